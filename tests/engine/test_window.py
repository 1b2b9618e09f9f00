from stager.engine.pacer import EASY_SIZE, Counters, Window


def size_after(seconds, throughput, busy, window=None):
    """`throughput(size)` is requests a second, of 4 KB each."""
    window, done = window or Window(256), 0.0
    for tick in range(1, seconds * 25):
        for _ in range(8):
            window.filled()
        done += throughput(window.size) / 25
        window.observe(Counters(tick / 25, int(done), int(done) * 4000), busy, streaming=False)
    return window.size


def test_it_opens_while_that_raises_the_throughput():
    assert size_after(2, lambda size: size / 0.05, busy=0.2) == 256


def test_it_stays_small_when_the_loop_is_busy():
    assert size_after(10, lambda size: size / 0.05, busy=1) == EASY_SIZE


def test_it_only_creeps_when_more_connections_gain_nothing():
    assert size_after(3, lambda _: 5000, busy=0.8) < 128


def test_a_step_that_only_makes_requests_slower_is_undone():
    assert size_after(25, lambda _: 300, busy=0.1) == EASY_SIZE


def test_a_fixed_window_stays():
    assert size_after(5, lambda _: 50, busy=0.1, window=Window(100, fixed=True)) == 100


def test_it_shrinks_to_what_a_slow_link_can_feed_and_does_not_stay_wider():
    window, sizes = Window(256), []
    size_after(2, lambda size: size / 0.05, busy=0.2, window=window)
    for tick in range(1, 1500):
        totals = Counters(2 + tick / 25, 10_000 + tick, 50_000_000 + tick * 80_000)
        window.observe(totals, 0.05, streaming=True)
        sizes.append(window.size)
    assert sizes[0] == 256
    assert max(sizes[1000:]) <= 36
