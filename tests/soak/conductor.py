"""Lets the job train a little, strikes at a random moment, looks at the damage, and restarts the job."""

import time
from collections import Counter

from soak.auditor import Auditor
from soak.census import Census, Place, recoverable
from soak.cluster import MILESTONE, NODES, TIER_TIMEOUT
from soak.faults import Faults
from soak.trainer import SAVE_EVERY
from support.waiting import wait_for

STEPS_PER_ROUND = 10
_MOST_RESTARTS = 4
_DRAIN_TIMEOUT = 3
"""Saves come faster here than a tier takes them. Without a pause, most would never leave the nodes."""


class Conductor:
    def __init__(self, cluster, random):
        self.cluster, self.census, self.auditor = cluster, Census(cluster), Auditor()
        self.struck, self.restored_from = Counter(), Counter()
        self._faults = Faults(cluster, self.census, random)
        self._random = random
        self._deck = []
        self._outages, self._lately = [], []
        """Those in force at any time since the look before the last, as their effects can come late."""
        self._has_recovered = True
        self.preemptions_checked = 0

    def warm_up(self):
        """Until a checkpoint has left the nodes, losing one would leave nothing to resume from."""
        self.train_to(STEPS_PER_ROUND)
        wait_for(lambda: self._are_shared(SAVE_EVERY, STEPS_PER_ROUND), "the first saves", timeout=180)

    def train_to(self, step):
        """With no tier out, the job must get there."""
        self.cluster.allow(step)
        for _ in range(_MOST_RESTARTS):
            self._keep_job_running()
            wait_for(lambda: self._has_arrived() or self._has_failed(), f"step {step}", timeout=180)
            if not self._has_failed():
                return
        raise AssertionError(f"the job keeps failing, though no tier is out: {self.cluster.events()[-1:]}")

    def play_round(self):
        cluster = self.cluster
        cluster.allow(cluster.allowed + STEPS_PER_ROUND)
        self._keep_job_running()
        self._run_commands()
        self._await_random_moment()
        was_recovered, self._has_recovered = self._has_recovered, False
        if self._strike() == self._faults.preempt and was_recovered and not cluster.has_order("diverge"):
            self._check_preemption()
        if self._random.random() < 0.8:  # Otherwise the next fault meets the recovery from this one.
            if self._faults.outages:
                if cluster.job is None:
                    self._keep_job_running()
                self._await(self._has_arrived, quiet=1.5 * TIER_TIMEOUT)
            else:
                self.train_to(cluster.allowed)
                self._await(self._is_drained, quiet=_DRAIN_TIMEOUT)
                self._has_recovered = True
        self._faults.end_round()
        if self._faults.rounds_diverged < 0:
            self._end_diverged_job()

    def finish(self):
        while self._faults.outages:
            self._faults.end_round()
        self._end_diverged_job()
        self.train_to(self.cluster.steps)
        wait_for(self.cluster.collect_commands, "the commands to end", timeout=180)
        self.cluster.site.wait_for_processes()
        self.look()

    def look(self):
        with self.cluster.paused():
            self._review()

    def _review(self):
        self.auditor.review(self.census.take(), [*self._lately, *self._outages])
        self._lately, self._outages = self._outages, list(self._faults.outages)
        for event in self.cluster.events()[:1] if self.auditor.awaits_restore else ():
            if "restored" in event:
                assert event["restored"] or self.cluster.jobs == 1, "the job began afresh"
                self.auditor.job_restored(event["restored"], event["id"], event["tier"])
                self.restored_from[event["tier"] or "nothing"] += 1

    def _strike(self):
        """From a shuffled deck, so that a short soak meets every kind too."""
        with self.cluster.paused():
            self._review()
            self._deck = self._deck or self._shuffled()
            for _ in range(100):
                for fault in self._deck:
                    if what := fault():
                        self._deck.remove(fault)
                        self.struck[fault.__name__] += 1
                        print(f"{self.struck.total()}, step {self.cluster.step}: {fault.__name__} {what}")
                        self._outages += self._faults.outages
                        self.auditor.accept(self.census.take(), self._outages)
                        return fault
                self._deck += self._shuffled()
        raise AssertionError("no fault has a target")

    def _check_preemption(self):
        """With no other fault in its way, the job saves its last step to the shared tier and ends well."""
        cluster = self.cluster
        wait_for(lambda: None not in cluster.statuses, "the preempted job to end", timeout=180)
        assert set(cluster.statuses) == {0} and "stopped" in cluster.events()[-1], cluster.events()[-1]
        wait_for(lambda: not cluster.signal_job(0), "the workers to end with the job")
        self.look()
        shared = recoverable(copy for copy in self.auditor.copies if copy.place == Place("lustre"))
        assert cluster.events()[-1]["stopped"] in shared.values(), f"the preemption's save is not in {shared}"
        self.preemptions_checked += 1

    def _end_diverged_job(self):
        if self.cluster.has_order("diverge"):
            self.cluster.end_job()

    def _shuffled(self):
        return self._random.sample(self._faults.kinds, len(self._faults.kinds))

    def _keep_job_running(self):
        if self._has_failed():
            self.cluster.end_job()
            self.look()
            self.auditor.job_starts(self._faults.outages)
            self.cluster.start_job()
            print(f"job {self.cluster.jobs} starts")

    def _run_commands(self):
        self.cluster.run_beside("archive")
        self.cluster.run_beside("prune", node=self._random.choice(["login", *NODES]))
        damaged = [copy for copy in self.auditor.copies if copy.is_damaged]
        if damaged and self._random.random() < 0.5:
            copy = self._random.choice(damaged)
            self.cluster.run_beside("verify", copy.id, "--repair", node=copy.place.node or "login")

    def _await_random_moment(self):
        cluster = self.cluster
        moment = cluster.activity + int(self._random.expovariate(1 / 250))
        self._await(lambda: cluster.activity >= moment or cluster.gate.is_uploading, quiet=1)

    def _await(self, condition, quiet):
        """Or until the job fails, or trains no step for so many seconds: which an outage may well cause."""
        step, since = self.cluster.step, time.monotonic()

        def is_over():
            nonlocal step, since
            if self.cluster.step != step:
                step, since = self.cluster.step, time.monotonic()
            return condition() or self._has_failed() or time.monotonic() - since > quiet

        wait_for(is_over, "the job to get on", timeout=600)

    def _has_arrived(self):
        if self.cluster.job is None or self.cluster.has_order("preempted"):
            return False
        if self.cluster.allowed == self.cluster.steps:
            return set(self.cluster.statuses) == {0}
        return self.cluster.step >= self.cluster.allowed

    def _is_drained(self):
        step = self.cluster.allowed
        milestone = step - step % MILESTONE
        return self._are_shared(step, *[milestone] * (milestone in self.auditor.kept))

    def _are_shared(self, *steps):
        shared = self.census.stores[Place("lustre")].path
        return all(any(shared.glob(f"step-{step:08d}-*/manifest.json")) for step in steps)

    def _has_failed(self):
        """Or has been ended before its last step."""
        cluster = self.cluster
        if cluster.job is None or any(cluster.statuses):
            return True
        return set(cluster.statuses) == {0} and "stopped" in cluster.events()[-1]
