"""Start the copies that the timeline calls for.

The pages that are due last are the ones to evict, which is Belady's rule. Their copies
start as soon as the link is free, but each stays on the device until its room is
needed.
"""

import operator
from typing import Any

from ...memory.copies import CopyState
from ...memory.pager import Pager
from ...memory.pages import Page
from ...plan.timeline import Event, Timeline


# The window, which ``window_of`` defines, is this share of the pinned memory, but
# within those shares of the target.
_WINDOW, _WINDOW_BOUNDS = 1 / 16, (1 / 32, 1 / 4)
# A page with a copy on the host costs less to evict, so its next use counts as this
# many times as far off.
_FAVOUR = 2
_due = operator.itemgetter(0)
_Dated = list[tuple[int, Page]]


def window_of(pager: Pager) -> float:
    """The most bytes that are queued each way, or that early fetches displace."""
    least, most = (share * pager.target for share in _WINDOW_BOUNDS)
    return min(max(_WINDOW * pager.link.host.reserved, least), most)


def _finish_old_copies(pager: Pager, timeline: Timeline) -> None:
    """Finish the copies that must have ended long ago, which frees their sources."""
    long_ago = pager.clock.now - window_of(pager) / pager.clock.rates[False]
    for page in list(pager.copies.pages.values()):
        if (copy := page.copy) is None:  # the fetch of an earlier one has ended it
            continue
        copy.is_wanted = False
        if copy.event is not None and copy.end < long_ago:
            pager.copies.finish(copy)
        has_arrived = copy.state is CopyState.ARRIVING and copy.end <= pager.clock.now
        # A prefetched page that was not used when it was due becomes resident, so that
        # it can be evicted like any other.
        if has_arrived and not copy.since <= timeline.cursor <= copy.due:
            pager.fetch(page)


def _coming(pager: Pager, timeline: Timeline) -> _Dated:
    """The evicted pages that will be used, in that order."""
    found = []
    for page in pager.ledger.away.values():
        due, event = timeline.next_event(page.label)
        if event == Event.USE and not (page.is_fixed or page.pins):
            found.append((due, page))
    return sorted(found, key=_due)


def _to_evict(pager: Pager, timeline: Timeline, coming: _Dated) -> _Dated:
    """Resident pages whose room is needed before they are, the last due first."""
    resident, now = [], len(timeline)
    for page in pager.ledger.queues[False].values():
        if page.label == 0 and page.used_at == now:  # a slice, which is about to die
            continue
        due, event = timeline.next_event(page.label)
        if event == Event.BIRTH:  # a backward uses pages in the reverse order
            due = timeline.cursor + 2 * abs(now - page.used_at)
        distance = (due - timeline.cursor) * (_FAVOUR if page.copy else 1)
        resident.append((distance, due, page))
    # Count room for only one window of the coming fetches, since the pages that come in
    # can leave again.
    window, fetched = window_of(pager) - pager.ledger.arriving, []
    for due, page in coming:
        if page.copy is None and window > 0:
            window -= page.size
            fetched.append((due, page.size))
    found, room = [], pager.room
    for _, due, page in sorted(resident, key=_due, reverse=True):
        needed = timeline.rise_until(due) + sum(n for when, n in fetched if when < due)
        if needed <= room and page.copy is None:
            break
        if needed > room and pager.can_evict(page):
            found.append((due, page))
            room += page.size
    return found


def _send(pager: Pager, leaving: _Dated) -> None:
    """Start to copy the pages that will be evicted to the host.

    Beyond the first window, that is done only where no more memory has to be pinned.
    """
    window = left = window_of(pager)
    for _, page in leaving:
        if page.copy is not None and left > 0:
            page.copy.is_wanted = True
            left -= page.size
    for _, page in leaving:
        if pager.copies.is_valid(page) or (storage := page()) is None:
            continue
        has_room = left > 0 or pager.link.host.has_room(page.size)
        if not has_room or pager.clock.backlog(is_outward=True) > window / 2:
            break
        pager.copies.send(page, storage)
        left -= page.size


def _prefetch(
    pager: Pager, timeline: Timeline, coming: _Dated, leaving: _Dated
) -> None:
    clock, window = pager.clock, window_of(pager)
    # The pages whose copies have reached the host, and which can so leave with no wait.
    # The last due is at the end.
    ready = [(d, p) for d, p in leaving[::-1] if p.copy and p.copy.end <= clock.now]
    for due, page in coming:
        if page.copy is not None:
            continue
        if clock.backlog(is_outward=False) > window:
            return
        rise = timeline.rise_until(due)
        if page.size + rise > pager.room:
            if pager.ledger.arriving > window:
                return
            # What the ops allocate until then must not have to wait for its room.
            needed = page.size + min(rise, window / 2)
            pager.make_room_by_dropping(page.size)
            ready = [(when, other) for when, other in ready if when > due]
            if needed > pager.room + sum(other.size for _, other in ready):
                return
            while page.size > pager.room and ready:
                if (other := ready.pop()[1])() is not None:
                    pager.evict_page(other)
        if not pager.prefetch(page):
            return
        copy: Any = page.copy
        copy.since, copy.due = timeline.cursor, due


def look_ahead(pager: Pager, timeline: Timeline) -> None:
    """Start the copies that are due. The caller has the lock, and pages may move."""
    _finish_old_copies(pager, timeline)
    if not timeline.is_following:
        return
    pager.ledger.collect()
    coming = _coming(pager, timeline)
    leaving = _to_evict(pager, timeline, coming)
    _send(pager, leaving)
    _prefetch(pager, timeline, coming, leaving)

    def wait(page: Page) -> float:
        return max(page.copy.end, pager.clock.now) if page.copy else float("inf")

    # Of those that can leave soonest, the last due is the next to be evicted.
    pager.demote(sorted((page for _, page in leaving), key=wait)[::-1])
