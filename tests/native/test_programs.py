"""Runs the C++ tests, and shows that the fake CUDA driver would notice a call left out of the engine."""

import pytest

from support.native import ADDRESS, ARM, PLAIN, THREAD

pytestmark = pytest.mark.timeout(600)


@pytest.mark.parametrize("flavour", [PLAIN, ADDRESS, THREAD], ids=lambda flavour: flavour.name)
def test_the_engine_passes_its_own_tests(flavour):
    done = flavour.run()
    assert done.returncode == 0, done.stdout


def test_the_engine_passes_them_on_arm_with_the_crc_instructions():
    done = ARM.run()
    assert done.returncode == 0 and "armv8 kernel" in done.stdout, done.stdout


@pytest.mark.parametrize(
    ("call", "test", "message"),
    [
        ("cuInit", "go_both_ways", "before cuInit"),
        ("cuCtxSetCurrent", "go_both_ways", "without a context"),
        ("cuThreadExchangeStreamCaptureMode", "go_both_ways", "during a capture"),
        ("cuMemHostRegister", "go_both_ways", "pageable copies"),
        ("cuMemHostUnregister", "go_both_ways", "live registrations"),
        ("cuEventRecord", "go_both_ways", "unrecorded event"),
        ("cuEventSynchronize", "go_both_ways", "sample.matches"),
        ("cuEventDestroy", "go_both_ways", "live handles"),
        ("cuStreamWaitEvent", "follow_the_producer", "std::byte{7}"),
        ("cuStreamSynchronize", "leave_no_copy_behind", "unregistered during a copy"),
    ],
)
def test_the_fake_driver_notices_a_missing_call(call, test, message):
    done = PLAIN.run(test, call)
    assert done.returncode == 1 and message in done.stdout, done.stdout
