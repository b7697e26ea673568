"""The one decision step, on arrays. The daemon, the Python API and the simulator all call it."""

from dataclasses import replace

import numpy as np

from evrm.calculator import guard, trends
from evrm.calculator.history import History
from evrm.calculator.latency.contention import contention
from evrm.calculator.latency.keeper import Demands
from evrm.calculator.latency.squeeze import squeezed
from evrm.calculator.policy.actor import Agent
from evrm.calculator.policy.lasting.decisions import keeper_of, offloader_of, with_asks
from evrm.calculator.policy.offload import Pace
from evrm.calculator.policy.protocol import Policy, name_of, proposal
from evrm.calculator.policy.rules import Threshold
from evrm.calculator.policy.takeover import takeovers
from evrm.calculator.refine.chain import refine
from evrm.calculator.refine.decision import Decision, Refinement
from evrm.calculator.refine.offload import refine_offload
from evrm.core.state import COMMON_LAYOUT, Array, HostState, Ints, Layout, Mask, total

_FIRST_MARGIN = 1.25  # over its use, for a newcomer's share of a space
_HELD_BACK = 0.5  # the pressure of an instance that uses all that it can get


class Step:
    """A tick is `observe`, `hold`, `propose`, `decide`, `offload`. A `rescue` may come between."""

    def __init__(
        self, hosts: int, instances: int, settings: Refinement, layout: Layout = COMMON_LAYOUT
    ) -> None:
        self.settings = settings
        self.history = History(hosts, instances, layout)

    def observe(self, state: HostState, never_waited: Mask | bool = False) -> HostState:
        """Remember the state, and add the pressure that no counter shows and what the past says."""
        state = replace(state, pressure=inferred_pressure(state, never_waited))
        self.history.push(state)
        return trends.with_trends(state, self.history, self.settings)

    def hold(self, policy: object, state: HostState) -> tuple[HostState, Demands]:
        """Add what latency targets call for."""
        if not state.latency:
            return state, Demands(np.full_like(state.share, np.inf))
        seen = contention(state, state.latency)
        with np.errstate(all="ignore"):
            demands = keeper_of(policy).keep(state, self.history, seen, self.settings)
            return squeezed(state, self.history, seen, demands), demands

    def propose(self, policy: Policy, state: HostState) -> tuple[Array, Ints]:
        """The proposal, and for each instance why the rule decides for it instead (or 0)."""
        causes = np.zeros_like(state.rank)
        if not causes.size:
            return state.share, causes
        with np.errstate(all="ignore"):
            proposed = proposal(policy, state, self.history)
            proposed = with_asks(policy, proposed, state, self.history)
            if name_of(policy) == Agent.name:
                causes = takeovers(proposed, state, self.history)
            if causes.any():
                proposed = np.where(causes, Threshold().propose(state, self.history), proposed)
        return proposed, causes

    def decide(self, proposed: Array, state: HostState) -> Decision:
        # The last second's average is no reason to undo a rescue from a moment ago.
        rescued = self._just_rescued
        held = replace(state, pressure=np.maximum(state.pressure, rescued * ~state.on_target))
        rescued[...] = 0
        peak = trends.lasting_peak(state, self.history, self.settings)
        return refine(proposed, held, peak, self.settings)

    def offload(self, policy: object, pace: Pace, state: HostState) -> Array:
        """Bytes to move out of each instance, at `pace` unless the policy has its own."""
        if not state.offload.any():
            return np.zeros_like(state.cache_bytes)
        with np.errstate(all="ignore"):
            proposed = offloader_of(policy, pace).offload(state, self.history, self.settings.tick_s)
        return refine_offload(np.asarray(proposed, float), state, self.settings)

    def rescue(self, alarm: Mask, state: HostState) -> Decision | None:
        """Grow the alarmed. None if nobody could be grown; a host where nobody could is left."""
        if not alarm.any():
            return None
        decision = guard.rescue(alarm, state, self.settings)
        grown = alarm & ((decision.share > state.share) | (decision.ceiling > state.ceiling))
        if not (helped := grown.any((1, 2), keepdims=True)).any():
            return None
        self._just_rescued[grown & state.layout.rate] = 1
        share = np.where(helped, decision.share, state.share)
        return replace(
            decision, share=share, ceiling=np.where(helped, decision.ceiling, state.ceiling)
        )

    @property
    def _just_rescued(self) -> Array:
        return self.history.kept("just_rescued")


def first_shares(state: HostState, headcount: Array | int) -> Array:
    """What newcomers start from: an equal part of a rate, and of a space what they occupy."""
    equal_part = state.pool / np.maximum(headcount, 1)
    occupied = np.where(state.usage >= 0, _FIRST_MARGIN * state.usage, equal_part)
    share = np.where(state.layout.space, occupied, equal_part)
    return np.minimum(share, state.ceiling)


def inferred_pressure(state: HostState, never_waited: Mask | bool = False) -> Array:
    """Weights and HTB hold an instance back without any throttling to count."""
    layout, nearly = state.layout, guard.NEARLY
    full = total(np.fmax(state.usage, 0) * state.managed) >= nearly * state.pool
    # A waking instance has the CPU weight of an equal part, but only its share of bandwidth.
    sizeable = layout.kernel_lends | (state.usage >= 0.1 * state.pool / state.headcount)
    at_share = full & sizeable & (state.usage >= nearly * state.share)
    at_ceiling = (layout.kernel_lends | layout.queued) & (state.usage >= nearly * state.ceiling)
    held = layout.rate & state.managed & (at_share | at_ceiling) & ~np.asarray(never_waited)
    # Whoever uses a disk waits for it, so that alone shows no wish for more.
    return np.where(held, np.maximum(state.pressure, _HELD_BACK), state.pressure * ~layout.queued)
