import multiprocessing
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from horizon.train.signals import StopRequests


def handlers():
    return signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)


def test_sigterm_only_asks_however_often_it_comes(capfd):
    before = handlers()
    with StopRequests() as stop:
        assert stop.signal is None
        signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGTERM)
    assert stop.signal == signal.SIGTERM
    assert "will finish and be saved" in capfd.readouterr().err
    assert handlers() == before


def test_a_second_ctrl_c_interrupts():
    before = handlers()
    with pytest.raises(KeyboardInterrupt), StopRequests() as stop:
        signal.raise_signal(signal.SIGINT)
        asked = stop.signal
        signal.raise_signal(signal.SIGINT)
    assert asked == signal.SIGINT
    assert handlers() == before


def test_another_thread_leaves_the_handlers_alone():
    def enter():
        with StopRequests():
            return handlers()

    with ThreadPoolExecutor() as pool:
        assert pool.submit(enter).result() == handlers()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_worker_can_still_be_terminated():
    with StopRequests():
        worker = multiprocessing.get_context("fork").Process(target=signal.raise_signal, args=(signal.SIGTERM,))
        worker.start()
        worker.join()
    assert worker.exitcode == -signal.SIGTERM
