"""Runs the rounds of the soak."""

import time
from collections import Counter

from soak.auditor import Auditor
from soak.cluster import MILESTONE, NODES, TIER_TIMEOUT
from soak.faults import Faults
from soak.scanner import Location, TierScanner, recoverable
from soak.trainer import SAVE_EVERY
from support.waiting import wait_for

STEPS_PER_ROUND = 10
_MOST_RESTARTS = 4
_DRAIN_TIMEOUT = 3
"""Seconds that a round waits for the shared tier. Without this pause, most saves would stay on the nodes."""


class SoakRunner:
    """In each round, lets the job train, injects a fault, audits the tiers, and restarts a failed job."""

    def __init__(self, cluster, random):
        self.cluster = cluster
        self.scanner = TierScanner(cluster)
        self.auditor = Auditor()
        self.fault_counts, self.restored_from = Counter(), Counter()
        self._faults = Faults(cluster, self.scanner, random)
        self._random = random
        self._pending_faults = []
        self._outages, self._earlier_outages = [], []
        """The outages since the last scan, and those of the interval before, whose effects can come late."""
        self._has_recovered = True
        self._destroyed_before_job = 0
        self.preemptions_checked = 0

    def warm_up(self):
        """Trains until checkpoints are on the shared tier. Before that, a lost node would lose the run."""
        self.train_to(STEPS_PER_ROUND)
        wait_for(lambda: self._are_shared(SAVE_EVERY, STEPS_PER_ROUND), "the first saves", timeout=180)

    def train_to(self, step):
        """Runs the job to that step, with restarts if needed. Call it only while there is no outage."""
        self.cluster.allow_steps_until(step)
        for _ in range(_MOST_RESTARTS):
            self._keep_job_running()
            wait_for(
                lambda: self._has_reached_allowed_step() or self._has_failed(), f"step {step}", timeout=180
            )
            if not self._has_failed():
                return
        raise AssertionError(f"the job keeps failing, though no tier is down: {self.cluster.events()[-1:]}")

    def run_round(self):
        cluster = self.cluster
        cluster.allow_steps_until(cluster.allowed_step + STEPS_PER_ROUND)
        self._keep_job_running()
        self._start_commands()
        self._await_random_moment()
        was_recovered, self._has_recovered = self._has_recovered, False
        if self._inject_fault() == self._faults.preempt and was_recovered and not cluster.has_flag("diverge"):
            self._check_preemption()
        if self._random.random() < 0.8:  # Otherwise the next fault comes during the recovery.
            if self._faults.outages:
                if cluster.job is None:
                    self._keep_job_running()
                self._await(self._has_reached_allowed_step, quiet=1.5 * TIER_TIMEOUT)
            else:
                self.train_to(cluster.allowed_step)
                self._await(self._is_drained, quiet=_DRAIN_TIMEOUT)
                self._has_recovered = True
        self._faults.end_round()
        if self._faults.rounds_diverged < 0:
            self._end_job_if_diverged()

    def finish(self):
        """Ends the outages, trains to the last step, and waits for every process to end."""
        while self._faults.outages:
            self._faults.end_round()
        self._end_job_if_diverged()
        self.train_to(self.cluster.steps)
        wait_for(self.cluster.collect_commands, "the commands to end", timeout=180)
        self.cluster.site.wait_for_processes()
        self.audit()

    def audit(self):
        """Scans the tiers and checks the result."""
        with self.cluster.paused():
            self._audit_paused()

    def _audit_paused(self):
        self.auditor.review(self.scanner.scan(), [*self._earlier_outages, *self._outages])
        self._earlier_outages, self._outages = self._outages, list(self._faults.outages)
        for event in self.cluster.events()[:1] if self.auditor.awaits_restore else ():
            if "restored" in event:
                assert event["restored"] or self.cluster.jobs == 1, "the job restored nothing"
                self.auditor.job_restored(event["restored"], event["id"], event["tier"])
                self.restored_from[event["tier"] or "nothing"] += 1

    def _inject_fault(self):
        """Injects the next fault that has a target, and returns it.

        The faults come from a shuffled list of all kinds, so that a short soak has every kind too.
        """
        with self.cluster.paused():
            self._audit_paused()
            self._pending_faults = self._pending_faults or self._shuffled_faults()
            for _ in range(100):
                for fault in self._pending_faults:
                    if detail := fault():
                        self._pending_faults.remove(fault)
                        self.fault_counts[fault.__name__] += 1
                        number = self.fault_counts.total()
                        print(f"{number}, step {self.cluster.step}: {fault.__name__} {detail}")
                        self._outages += self._faults.outages
                        self.auditor.accept_losses(self.scanner.scan(), self._outages)
                        return fault
                self._pending_faults += self._shuffled_faults()
        raise AssertionError("no fault has a target")

    def _check_preemption(self):
        """Checks that a preempted job, with no other fault, saves to the shared tier and exits 0.

        Its `close` may raise only if a fault during this job destroyed every copy of a checkpoint to keep.
        """
        cluster = self.cluster
        wait_for(lambda: None not in cluster.statuses, "the preempted job to end", timeout=180)
        *_, before, last = cluster.events()
        if self.auditor.destroyed > self._destroyed_before_job and "error" in last:
            assert last["error"].splitlines()[-1].startswith("tierctl.errors.SaveFailed"), last
            last = before
        else:
            assert set(cluster.statuses) == {0}, last
        assert "stopped" in last, last
        wait_for(lambda: not cluster.signal_job(0), "the workers to end with the job")
        self.audit()
        shared = recoverable(copy for copy in self.auditor.copies if copy.location == Location("lustre"))
        assert last["stopped"] in shared.values(), f"the preemption's save is not in {shared}"
        self.preemptions_checked += 1

    def _end_job_if_diverged(self):
        if self.cluster.has_flag("diverge"):
            self.cluster.end_job()

    def _shuffled_faults(self):
        return self._random.sample(self._faults.kinds, len(self._faults.kinds))

    def _keep_job_running(self):
        if self._has_failed():
            self.cluster.end_job()
            self.audit()
            self.auditor.job_starts(self._faults.outages)
            self._destroyed_before_job = self.auditor.destroyed
            self.cluster.start_job()
            print(f"job {self.cluster.jobs} starts")

    def _start_commands(self):
        self.cluster.start_in_background("archive")
        self.cluster.start_in_background("prune", node=self._random.choice(["login", *NODES]))
        damaged = [copy for copy in self.auditor.copies if copy.is_damaged]
        if damaged and self._random.random() < 0.5:
            copy = self._random.choice(damaged)
            self.cluster.start_in_background(
                "verify", copy.id, "--repair", node=copy.location.node or "login"
            )

    def _await_random_moment(self):
        cluster = self.cluster
        moment = cluster.activity + int(self._random.expovariate(1 / 250))
        self._await(lambda: cluster.activity >= moment or cluster.proxy.is_uploading, quiet=1)

    def _await(self, condition, quiet):
        """Waits until the condition holds, the job fails, or it trains no step for `quiet` seconds.

        An outage can stop training, so a stall is not a failure here.
        """
        step, since = self.cluster.step, time.monotonic()

        def is_over():
            nonlocal step, since
            if self.cluster.step != step:
                step, since = self.cluster.step, time.monotonic()
            return condition() or self._has_failed() or time.monotonic() - since > quiet

        wait_for(is_over, "the job to make progress", timeout=600)

    def _has_reached_allowed_step(self):
        if self.cluster.job is None or self.cluster.has_flag("preempted"):
            return False
        if self.cluster.allowed_step == self.cluster.steps:
            return set(self.cluster.statuses) == {0}
        return self.cluster.step >= self.cluster.allowed_step

    def _is_drained(self):
        """Whether the shared tier has the latest step, and the latest milestone if that still exists."""
        step = self.cluster.allowed_step
        milestone = step - step % MILESTONE
        return self._are_shared(step, *[milestone] * (milestone in self.auditor.kept))

    def _are_shared(self, *steps):
        shared = self.scanner.stores[Location("lustre")].path
        return all(any(shared.glob(f"step-{step:08d}-*/manifest.json")) for step in steps)

    def _has_failed(self):
        """Whether the job has failed, has been killed, or has stopped before its last step."""
        cluster = self.cluster
        if cluster.job is None or any(cluster.statuses):
            return True
        return set(cluster.statuses) == {0} and "stopped" in cluster.events()[-1]
