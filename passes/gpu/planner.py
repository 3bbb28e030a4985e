"""What the planners of GPU kernels have in common, and the planner of kernels that share a launch."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

from ..codegen.planner import P, Planner
from .device import Device
from .plans import GroupPlan

# More than this for a workgroup would leave no room for a second one on its processor.
_USEFUL_BYTES = 100 << 10


def useful_bytes(device: Device) -> int:
    return min(device.shared_bytes, _USEFUL_BYTES)


def unless_it_fits(device: Device, threads: int, shared_bytes: int = 0) -> Iterator[str]:
    if threads > device.most_threads:
        yield f"it needs {threads} threads in a workgroup, and the target allows {device.most_threads}"
    if shared_bytes > device.shared_bytes:
        yield f"it needs {shared_bytes} bytes of shared memory, and the target has {device.shared_bytes}"


def unless_teams_fit(device: Device, team: int, teams: int) -> Iterator[str]:
    """For teams whose threads exchange registers."""
    if team.bit_count() != 1 or teams.bit_count() != 1:
        yield "the threads of a team, and the teams of a workgroup, must be a power of two in number"
    if team * teams % device.subgroup:
        yield f"a workgroup must be whole subgroups of {device.subgroup} threads"
    yield from unless_it_fits(device, team * teams)


class MemberPlanner(Planner[P]):
    """Of a node that can be in a group."""

    @abstractmethod
    def threads(self, plan: P) -> int: ...

    @abstractmethod
    def in_group(self, members: int) -> list[tuple[float, P]]:
        """Plans for one of that many members, the best first, each with a cost that adds up over them."""

    def can_join(self, plan: P, first: P) -> bool:
        return self.threads(plan) == self.threads(first)


class GroupPlanner(Planner[GroupPlan]):
    plan_type = GroupPlan

    def __init__(self, members: Sequence[MemberPlanner[Any]]) -> None:
        self.members = members

    def proposals(self) -> Iterator[GroupPlan]:
        """For each size of workgroup that all of the members can have, the best plan of each."""
        choices = []
        for member in self.members:
            by_threads: dict[int, tuple[float, Any]] = {}
            for cost, plan in member.in_group(len(self.members)):
                by_threads.setdefault(member.threads(plan), (cost, plan))
            choices.append(by_threads)
        sizes = [size for size in choices[0] if all(size in each for each in choices)]
        for size in sorted(sizes, key=lambda size: sum(each[size][0] for each in choices)):
            yield GroupPlan(members=tuple(each[size][1] for each in choices))

    def objections(self, plan: GroupPlan) -> Iterator[str]:
        if len(plan.members) != len(self.members):
            yield f"the group has {len(self.members)} members"
        for number, (member, own) in enumerate(zip(self.members, plan.members, strict=True)):
            if reason := member.objection_to(own):
                yield f"member {number}: {reason}"
            if not member.can_join(own, plan.members[0]):
                yield f"member {number} must have the first one's number of threads, and its instruction"
