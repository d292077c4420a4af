"""Which accounts have names so alike that they may be one person's."""

from collections import defaultdict
from collections.abc import Iterable
from enum import IntEnum

from helpers.course.grading.lms.names import Sender
from helpers.course.grading.spelling import any_order, first_name_first, folded
from helpers.course.grading.students import Account


class Likeness(IntEnum):
    EXACT = 0
    RESPELT = 1
    """The same name as another platform would write it, such as `Eve Evans` and Canvas's `evanseve`."""
    SIMILAR = 2
    """Such as Jose and José, or Li Wei and Wei Li. That is a reason to ask, and never to link."""


def likeness(one: Sender, other: Sender) -> Likeness:
    """For two senders whose names fold to the same letters."""
    if one.name == other.name:
        return Likeness.EXACT
    same_order = folded(first_name_first(one.name)) == folded(first_name_first(other.name))
    if one.platform != other.platform and (same_order or "canvas" in (one.platform, other.platform)):
        return Likeness.RESPELT
    return Likeness.SIMILAR


class Namesakes:
    def __init__(self, accounts: Iterable[Account]) -> None:
        self._by_spelling: dict[str, list[Account]] = defaultdict(list)
        for account in accounts:
            for spelling in _spellings(account):
                self._by_spelling[spelling].append(account)

    def of(self, account: Account) -> list[Account]:
        found = {other.handle: other for spelling in _spellings(account) for other in self._by_spelling[spelling]}
        return [other for other in found.values() if other is not account]

    def closest(self, account: Account) -> list[Account]:
        """The accounts with the very same name or, if there is none, with the same name respelt."""
        for wanted in (Likeness.EXACT, Likeness.RESPELT):
            if found := [other for other in self.of(account) if likeness(account.sender, other.sender) == wanted]:
                return found
        return []


def _spellings(account: Account) -> list[str]:
    return [] if account.sender.anonymous else sorted(any_order(account.sender.name))
