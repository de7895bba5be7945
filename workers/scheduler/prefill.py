"""Gives a step's budget to prompts, started ones and waiting ones, and admits the waiting."""

import math

from warmfleet.core.arrays import BlockIds, Ints
from warmfleet.wire.generation import Priority, Submission
from warmfleet.workers.scheduler import kernels
from warmfleet.workers.scheduler.admission import Admission
from warmfleet.workers.scheduler.batch_table import BatchTable
from warmfleet.workers.scheduler.images import ImagePlanner
from warmfleet.workers.scheduler.pacing import StepBudget, StepCostFit
from warmfleet.workers.scheduler.prompt_order import Prompt, PromptOrder
from warmfleet.workers.scheduler.requests import Limits, Sequence, State
from warmfleet.workers.scheduler.step import Step
from warmfleet.workers.scheduler.waiting import ONLINE_TURNS, PASSES_ALLOWED

# Steps stay short for so long after two tenants have sent requests, since the next may come.
TENANT_MEMORY_S = 60.0
_DECODE_STEPS_PER_TIMING = 4


class PrefillPlanner:
    """Fills what decoding has left of a step with chunks of prompts.

    `PromptOrder` says whose turn it is, and `StepBudget` how long the chunk may be. Each chunk's
    blocks are registered before the next prompt is looked up, so that it can share them.
    """

    def __init__(
        self, limits: Limits, table: BatchTable, admission: Admission, images: ImagePlanner | None
    ) -> None:
        self._limits = limits
        self._table = table
        self._admission = admission
        self._images = images
        self.has_unfit_image = False  # The last step ended at one that it could not take whole.
        is_strict = limits.scheduling_policy != "cache-aware"
        self._order = PromptOrder(limits.max_num_batched_tokens, is_strict)
        self._fit = StepCostFit(limits.max_num_batched_tokens)
        self._num_decode_steps = 0
        # Requests that reached an empty worker between two steps are likely one caller's batch. It
        # is best served by long steps, even though some of its answers begin before others.
        self._is_one_batch = True
        self._may_join_batch = True
        self._num_batch_tokens = 0  # the most that it has had left to compute
        self._last_tenant = 0
        self._last_arrival_s = -math.inf
        self._has_tenants_until_s = -math.inf
        self._num_passes = 0  # admissions past a tenant that has nothing running
        self._was_cut_short = False  # the last step, for the sake of a first token

    def note_arrival(self, submission: Submission, now_s: float, is_first: bool) -> None:
        """Learns who waits for steps. A request `is_first` if the worker has no other."""
        if is_first:
            self._is_one_batch = True
            self._may_join_batch = True
            self._num_batch_tokens = 0
        elif not self._may_join_batch:
            self._is_one_batch = False
        tenant = submission.owner.tenant
        if tenant != self._last_tenant:
            self._last_tenant = tenant
            self._has_tenants_until_s = self._last_arrival_s + TENANT_MEMORY_S
        self._last_arrival_s = now_s

    def note_time(self, step: Step, seconds: float) -> None:
        """Learns from the time that a step took."""
        if not step.num_prefill_tokens:
            self._num_decode_steps += 1
            if self._num_decode_steps % _DECODE_STEPS_PER_TIMING != 1:
                return
        plan = step.plan
        num_pairs, num_context = kernels.count_attention(plan.query_starts, plan.context_lens)
        if not step.num_prefill_tokens:
            num_pairs = 0
        self._fit.add(len(plan.token_ids), num_pairs, num_context, seconds)

    def fill(
        self, rows: Ints, decodes: kernels.Decodes, may_admit: bool, now_s: float
    ) -> list[BlockIds]:
        """Schedules prompts, and returns the blocks that each chunk has registered.

        `rows` are the started prompts that can run, oldest first.
        """
        self._may_join_batch = False
        self.has_unfit_image = False
        admission = self._admission
        if not len(rows) and not (may_admit and admission.waiting):
            return []
        sequences = (admission.running[row] for row in rows.tolist())
        started = [self._describe(each) for each in sequences if not self._is_stalled(each)]
        if len(admission.running) > 1 or admission.waiting:
            started = [prompt for prompt in started if prompt.priority is not Priority.IDLE]
        budget = self._new_budget(started, decodes, now_s)
        if len(admission.tenants) > 1 or now_s < self._has_tenants_until_s:
            self._charge_decodes()
        return self._hand_out(budget, started, may_admit, now_s)

    def _hand_out(
        self, budget: StepBudget, started: list[Prompt[Sequence]], may_admit: bool, now_s: float
    ) -> list[BlockIds]:
        """Serves one prompt after the other. `started` loses each that has had its chunk."""
        admission = self._admission
        pending = []
        closed: set[int] = set()  # tenants that can have no more admitted in this step
        is_passing = False  # a tenant that has nothing running is among them
        has_served_online = False
        must_end = False  # whether the step takes only prompts that it can finish
        may_cut_short = not self._is_one_batch and not self._was_cut_short
        self._was_cut_short = False
        while not budget.is_spent:
            prompts = started + admission.waiting.heads(closed) if may_admit else started
            if not prompts:
                break
            prompt = self._order.pick(prompts)
            if not prompt.is_started:
                sequence = prompt.item
                if must_end and prompt.num_left and not self._fit_chunk(budget, prompt, must_end):
                    break
                begun = self._begin(sequence, started, now_s)
                if begun is None:
                    if sequence.state is State.WAITING:
                        closed.add(prompt.tenant)
                        if prompt.tenant not in admission.tenants:
                            # Tenants that have something running must not take its room for ever.
                            is_passing = True
                            closed.update(admission.tenants)
                            may_admit = self._num_passes < PASSES_ALLOWED
                    continue
                self._num_passes += is_passing
                prompt = begun

            count = self._fit_chunk(budget, prompt, must_end)
            if count and self._images is not None:
                count = self._images.fit_chunk(prompt.item, count, budget.num_tokens)
                self.has_unfit_image = not count
            if not count:
                break
            if count < min(prompt.num_left, self._limits.max_chunk_tokens):
                # The budget or an image has cut it. What is left must not admit another prompt,
                # which might compute the rest of the same prefix beside it.
                budget.num_tokens = 0
            registration = self._table.schedule_chunk(prompt.item.row, count)
            count -= registration.num_deferred
            pending.append(registration.pending)
            budget.spend(len(prompt.item.tokens) - prompt.num_left, count)
            self._order.charge(prompt, count, prompts)
            if prompt in started:
                started.remove(prompt)
            if prompt.priority is Priority.ONLINE:
                has_served_online = True
                # A first token should not wait for part of a longer prompt. But if every step
                # ended so, the device would be half idle while long prompts wait.
                must_end |= may_cut_short and count == prompt.num_left
        if not is_passing and not budget.is_spent:
            self._num_passes = 0
        if has_served_online:
            self._age_batch_prompts(started)
        return pending

    def _begin(
        self, sequence: Sequence, started: list[Prompt[Sequence]], now_s: float
    ) -> Prompt[Sequence] | None:
        """Uses a waiting sequence's turn. Returns the started prompt to compute in it, if any.

        That is its own, unless another is about to compute its next block. The two would compute
        that prefix side by side, so it lends its turn to the other.
        """
        admission = self._admission
        need = admission.find_need(sequence)
        scorer = None if sequence.request.scores is None else admission.find_scorer(sequence)
        for prompt in started:
            if prompt.item is scorer or self._computes_next(prompt.item, sequence, need.num_held):
                return prompt
        # A block can be shared as soon as it is scheduled, but its scores only once they exist.
        if scorer is not None or not admission.admit(sequence, now_s, need):
            return None
        if sequence.state is not State.RUNNING or self._is_stalled(sequence):
            return None
        return self._describe(sequence)

    def _is_stalled(self, sequence: Sequence) -> bool:
        """Returns whether a running prompt has to wait for an image to be encoded."""
        return self._images is not None and self._images.is_stalled(sequence)

    def _computes_next(self, other: Sequence, sequence: Sequence, num_held: int) -> bool:
        """Returns whether `other` has yet to compute the block after a sequence's hit."""
        wanted = self._limits.reusable(sequence)[num_held : num_held + 1].tobytes()
        if not wanted or wanted != other.hashes[num_held : num_held + 1].tobytes():
            return False
        return self._table.will_register(other.row, num_held)

    def _describe(self, sequence: Sequence) -> Prompt[Sequence]:
        num_left = len(sequence.tokens) - self._table.num_computed.item(sequence.row)
        return Prompt(sequence, sequence.tenant, sequence.weight, num_left, sequence.priority, True)

    def _fit_chunk(self, budget: StepBudget, prompt: Prompt[Sequence], must_end: bool) -> int:
        """Returns how many of a prompt's tokens the step takes."""
        if not self._limits.groups.entries:
            # An encoder keeps nothing between steps, so it takes a text whole or not at all.
            return prompt.num_left if prompt.num_left <= budget.num_tokens else 0
        depth = len(prompt.item.tokens) - prompt.num_left
        count = budget.fit(depth, prompt.num_left)
        if must_end and count < prompt.num_left:
            self._was_cut_short = True
            return 0
        return min(count, self._limits.max_chunk_tokens)

    def _new_budget(
        self, started: list[Prompt[Sequence]], decodes: kernels.Decodes, now_s: float
    ) -> StepBudget:
        cost = self._fit.cost
        decode_s = cost.decode_s(decodes.num_tokens, decodes.num_context_tokens) if cost else 0.0
        has_tenants = now_s < self._has_tenants_until_s
        is_shared = any(prompt.priority is Priority.IDLE for prompt in started)
        queued_tokens = max((_count_uncached(prompt.item) for prompt in started), default=0)
        if self._is_one_batch:
            num_left = self._admission.waiting.num_tokens + sum(each.num_left for each in started)
            queued_tokens = self._num_batch_tokens = max(self._num_batch_tokens, num_left)
        elif decodes.num_tokens and not (is_shared or has_tenants):
            is_shared = self._has_online_stream()
        max_tokens = self._limits.max_num_batched_tokens - decodes.num_tokens
        return StepBudget.of(cost, max_tokens, decode_s, is_shared, queued_tokens, has_tenants)

    def _has_online_stream(self) -> bool:
        """Returns whether an online sequence decodes. It must be asked before any chunk is in."""
        return any(
            sequence.priority is Priority.ONLINE and self._table.num_scheduled[row]
            for row, sequence in self._admission.running.items()
        )

    def _charge_decodes(self) -> None:
        for tenant, holding in self._admission.tenants.items():
            num_tokens = int(self._table.num_scheduled[holding.rows()].sum())
            self._order.charge_decodes(tenant, holding.weight, num_tokens)

    def _age_batch_prompts(self, passed_over: list[Prompt[Sequence]]) -> None:
        """Promotes a started batch prompt once online ones have had many steps in its place."""
        for prompt in passed_over:
            if prompt.priority is Priority.BATCH:
                prompt.item.num_steps_passed += 1
                if prompt.item.num_steps_passed >= ONLINE_TURNS:
                    prompt.item.promote()


def _count_uncached(sequence: Sequence) -> int:
    """Returns the tokens that a started prompt had to compute when it began."""
    reuse = sequence.request.reuse
    return len(sequence.tokens) - (reuse.num_tokens if reuse else 0)
