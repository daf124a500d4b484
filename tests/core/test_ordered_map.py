"""The contract of `ordered_map`. Nothing here depends on which thread runs an item, or on how threads are pooled."""

import itertools
import os
import signal
import threading
import time
import weakref

import pytest

from tests.faults.subprocess_helpers import linux_only, run_in_subprocess
from tfrex.concurrency.ordered_map import Lookahead, ordered_flat_map, ordered_map

TIMEOUT_SECONDS = 30
thread_counts = pytest.mark.parametrize("threads", [1, 2, 5])


class CountingItems:
    """An infinite generator that records how far it was advanced, and whether it was closed."""

    def __init__(self):
        self.fetched_count, self.is_closed = 0, False
        self.generator = self._generate_items()

    def _generate_items(self):
        try:
            for item in itertools.count():
                self.fetched_count += 1
                yield item
        finally:
            self.is_closed = True


def return_after_delay(item):
    time.sleep(0.001 * (2 - item % 3))  # Later items often finish first.
    return item


def take_results(results, count):
    return list(itertools.islice(results, count))


@thread_counts
@pytest.mark.parametrize("item_count", [0, 1, 2, 40])
def test_results_are_in_item_order(threads, item_count):
    assert list(ordered_map(return_after_delay, range(item_count), threads)) == list(range(item_count))


def test_items_are_processed_concurrently():
    has_started = threading.Event()

    def wait_for_next_item(item):
        if item == 6:
            has_started.set()
        return item != 5 or has_started.wait(TIMEOUT_SECONDS)

    assert all(ordered_map(wait_for_next_item, range(10), 3))


@thread_counts
@pytest.mark.parametrize("failing_item", [0, 1, 7])
def test_the_first_function_error_is_raised_at_its_position(threads, failing_item):
    def fail_from_item(item):
        if return_after_delay(item) >= failing_item:
            raise KeyError(item)
        return item

    results = ordered_map(fail_from_item, range(20), threads)
    assert take_results(results, failing_item) == list(range(failing_item))
    with pytest.raises(KeyError, match=f"^{failing_item}$"):
        next(results)


@thread_counts
def test_an_iterator_error_is_raised_after_all_earlier_results(threads):
    def generate_items():
        yield from range(7)
        raise KeyError

    results = ordered_map(return_after_delay, generate_items(), threads)
    assert take_results(results, 7) == list(range(7))
    with pytest.raises(KeyError):
        next(results)


@thread_counts
def test_an_error_closes_the_items(threads):
    items = CountingItems()
    with pytest.raises(ZeroDivisionError):
        list(ordered_map(lambda item: 1 / (item - 5), items.generator, threads))
    assert items.is_closed


@pytest.mark.parametrize(("item_bytes", "ahead", "max_pending"), [(0, 6, 6), (1 << 30, 1000, 4)])
def test_prefetching_is_bounded_by_count_and_by_bytes(item_bytes, ahead, max_pending):
    items = CountingItems()
    results = ordered_map(int, items.generator, 4, lambda item: item_bytes, ahead)
    for consumed_count in range(1, 10):
        next(results)
        time.sleep(0.005)  # Lets the threads prefetch as far as they will.
        assert items.fetched_count - consumed_count <= max_pending
    results.close()


@thread_counts
def test_consumed_results_are_released(threads):
    results = ordered_map(lambda item: {item}, range(100), threads)
    references = [weakref.ref(result) for result in itertools.islice(results, 50)]
    assert [reference() for reference in references[:40]] == [None] * 40
    results.close()


@thread_counts
def test_close_waits_for_running_calls_and_closes_the_items(threads):
    items, running_items = CountingItems(), set()

    def track_item(item):
        running_items.add(item)
        running_items.remove(return_after_delay(item))

    results = ordered_map(track_item, items.generator, threads)
    take_results(results, 5)
    results.close()
    assert (running_items, items.is_closed) == (set(), True)


def test_a_slow_item_does_not_stall_the_small_items_after_it():
    has_started = threading.Event()

    def wait_for_distant_item(item):
        if item == 15:
            has_started.set()
        return item != 3 or has_started.wait(TIMEOUT_SECONDS)

    assert all(ordered_map(wait_for_distant_item, range(30), 2, lambda item: 1000))


def test_nested_calls_share_the_threads():
    used_threads = set()

    def record_thread(item):
        used_threads.add(threading.current_thread())
        return return_after_delay(item)

    def sum_range(stop):
        return sum(ordered_map(record_thread, range(stop), 3))

    stops = ordered_map(record_thread, range(12), 3)
    assert list(ordered_map(sum_range, stops, 3)) == [stop * (stop - 1) // 2 for stop in range(12)]
    assert len(used_threads) <= 3


def test_an_iterator_outlives_the_call_inside_which_it_started():
    inner = ordered_map(return_after_delay, range(40), 3)
    first_results = list(ordered_map(int, itertools.islice(inner, 10), 3))
    assert [*first_results, *inner] == list(range(40))


@thread_counts
def test_generators_are_flattened_in_order_up_to_an_error(threads):
    def generate_results(item):
        yield from ((item, return_after_delay(index)) for index in range(item))
        if item == 6:
            raise KeyError

    results = ordered_flat_map(generate_results, range(9), threads, Lookahead(4, 0, 5), None, lambda result: 1)
    assert take_results(results, 21) == [(item, index) for item in range(7) for index in range(item)]
    with pytest.raises(KeyError):
        next(results)


def test_generators_pause_at_the_byte_limit_and_are_closed():
    sources = [CountingItems() for _ in range(3)]
    results = ordered_flat_map(lambda source: source.generator, sources, 3, Lookahead(5, 0, 10), None, lambda _: 1)
    take_results(results, 5)
    time.sleep(0.02)  # Lets the threads prefetch as far as they will.
    results.close()
    assert sum(source.fetched_count for source in sources) <= 5 + 10 + 3 + 3  # Consumed, buffered, first, running.
    assert all(source.is_closed for source in sources if source.fetched_count)


def fork_during_iteration():
    results = ordered_map(return_after_delay, range(40), 3)
    first_results = take_results(results, 5)
    if not (child_pid := os.fork()):
        signal.alarm(TIMEOUT_SECONDS)
        with pytest.raises(RuntimeError, match="fork"):
            list(results)
        assert list(ordered_map(return_after_delay, range(40), 3)) == list(range(40))
        os._exit(0)
    assert os.waitpid(child_pid, 0)[1] == 0
    assert [*first_results, *results] == list(range(40))


@linux_only
def test_after_a_fork_only_the_parent_continues_and_the_child_can_start_again():
    run_in_subprocess(fork_during_iteration)


def interrupt_iteration():
    def send_interrupt(item):
        if item == 10:
            os.kill(os.getpid(), signal.SIGINT)
        return return_after_delay(item)

    items = CountingItems()
    results = ordered_map(send_interrupt, items.generator, 3)
    with pytest.raises(KeyboardInterrupt):
        take_results(results, 10_000)
    results.close()
    assert items.is_closed
    assert list(ordered_map(return_after_delay, range(40), 3)) == list(range(40))


@linux_only
def test_ctrl_c_stops_the_iteration_and_later_ones_work():
    run_in_subprocess(interrupt_iteration)


def exit_during_iteration():
    global unfinished_results
    unfinished_results = ordered_map(return_after_delay, itertools.count(), 3)
    print(take_results(unfinished_results, 3))


def test_an_unfinished_iteration_does_not_block_interpreter_exit():
    assert run_in_subprocess(exit_during_iteration) == "[0, 1, 2]\n"
