"""A worker: claims calls one by one, and reports on each. `contain/messages.py` has its messages.

After a result that is marked as its last, it claims nothing more and waits to be ended.
"""

import errno
import gc
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, TypeGuard

from sexton.contain import (
    forkserver,
    keeper,
    limits,
    messages,
    namespaces,
    output_files,
    process,
    rundir,
    scratch,
    shortage,
)
from sexton.contain.channel import Channel, ClaimPipe, Frame
from sexton.contain.messages import RANGE, RESULT, WorkerSetup
from sexton.contain.startup import say
from sexton.script import rebuild
from sexton.script.copies import watch
from sexton.script.variables import variables
from sexton.wire.values import NUMBERS, Stored
from sexton.worker import (
    changes,
    coroutines,
    current,
    forks,
    job_arguments,
    namespace,
    outcomes,
    output,
    reset,
    shared,
    shutdown,
    surroundings,
)
from sexton.worker.cancelled import Cancelled
from sexton.worker.channel import SharedChannel
from sexton.worker.outcomes import Failure, describe, store
from sexton.worker.usage import UsageMeter

if TYPE_CHECKING:  # many workers never get a range
    from sexton.worker.ranges import RangeRunner

_SIGTERM_WAIT_S = 1.0
_BRIEF_S = 0.001
# How long it waits out a shortage. No longer, as its own calls may have used everything up.
_PATIENCE_S = 10.0


def serve_forks(
    settings: tuple[str, str, str | bool, int],
    preload: tuple[list[str], bytes, list[bytes], int] | None,
) -> None:
    if preload:
        names, cwd, path, _ = preload
        with suppress(BaseException):  # each worker then fails in the same way, and says so
            os.chdir(cwd)
            sys.path[:] = map(os.fsdecode, path)
            for name in names:
                __import__(name)
        output.flush()
    gc.freeze()  # or each worker's first collection would copy every page
    forkserver.serve(*settings, _work)


def _work(config: keeper.KeeperConfig, claims: int, channel: int) -> NoReturn:
    try:
        worker = WorkerProcess(config, claims, channel)
    except OSError as error:
        _give_up(Channel(channel), error)
    worker.run()


def _is_short(error: object) -> TypeGuard[OSError]:
    """A worker starts no process of its own, so EAGAIN is the error of a module that it imports."""
    is_shortage = isinstance(error, OSError) and shortage.is_shortage(error)
    return is_shortage and not isinstance(error, BlockingIOError)


def _give_up(channel: Channel, error: OSError) -> NoReturn:
    """What it has claimed has not begun. After a shortage, that goes to another worker."""
    channel.send(messages.encode(messages.not_started(error)))
    os._exit(1)


class WorkerProcess:
    def __init__(
        self, config: keeper.KeeperConfig, claims: int, channel: int, external: bool = False
    ) -> None:
        shortage.stop_waiting(_PATIENCE_S)
        self._pid, self._outer_pid = os.getpid(), namespaces.own_outer_pid()
        namespaces.close_outer_proc()
        self._config = config
        self._external = external
        self._scratch = config.scratch
        self._finalizer: Callable[[], object] | None = None
        self._blobs = config.blobs
        self.channel = SharedChannel(channel)
        self.claims = ClaimPipe(claims)
        config.containment.set_up_process()
        self.tree = config.tree_of(process.identify(os.getppid()))
        self.tree.add_main(process.identify(self._pid))
        rebuild.directory, shared.loader = config.blobs, namespace.load
        agent_socket = f"{config.run_dir}/{rundir.AGENT_SOCKET}"
        running = current.Running(self._send_progress, agent_socket, config.scratch)
        self.running = current.running = running
        self._cached: tuple[Stored, Callable[..., object]] | None = None
        self.in_user_code = self._is_in_initializer = False
        self.is_terminated = self._has_served = self._is_redirected = False
        self._ranges: RangeRunner | None = None
        self._calls_left: int | None = None
        self._is_actor = False
        self._cancelled = 0  # the last of an actor's calls that was
        self._handler = self._on_sigterm

    def run(self) -> NoReturn:
        self._handle_signals()
        self._send(messages.WorkerHello(self._outer_pid))
        with suppress(KeyboardInterrupt):
            frames = self._frames()
            setup = next((WorkerSetup(*frame) for frame in frames), None)
            if setup and setup.cpus:
                os.sched_setaffinity(0, setup.cpus)
            if setup and setup.mpi_ranks:
                from sexton.worker.mpi_node import MpiNode

                MpiNode(self._config, setup, self.channel).run(frames, self.claims)
            more = setup is not None and self._set_up(setup)
            for frame in frames:
                if more and frame[0] == RANGE:
                    more = self._serve_range(*frame[1:])
                elif more and self.claims.claim(frame[0]):
                    more = self._serve(*frame)
            # A SIGTERM follows the channel's end. It must not hit what the clean-up starts.
            waits = self._finalizer or signal.getsignal(signal.SIGTERM) is self._handler
            if waits and not self.is_terminated:
                time.sleep(_SIGTERM_WAIT_S)
        self._clean_up()
        os._exit(0)

    def _handle_signals(self) -> None:
        signal.signal(signal.SIGTERM, self._handler)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        forks.keep_handler_from_children(self._handler)

    def _clean_up(self) -> None:
        signal.signal(signal.SIGTERM, lambda *_: None)
        was_stopped, self.is_terminated = self.is_terminated, False
        finalizer, self._finalizer = self._finalizer, None
        if finalizer:
            with suppress(OSError):
                self.baseline.enter_directory()
            ok, error = self._run_user_code(finalizer)
            if not ok:
                say(f"a worker's finalizer failed:\n{describe(error)}")
        output.flush()
        # Return to the profiler, if there is one. With no call, it would replace a useful profile.
        if self._external and self._has_served:
            raise SystemExit
        if not self._external:
            # The threads of a call that was stopped are not to finish its work.
            self._run_user_code(partial(shutdown.end, join_threads=not was_stopped))
            output.flush()
            output.flush_native()

    def _frames(self) -> Iterator[Frame]:
        while (frames := self.channel.receive()) is not None:
            if not (self._is_actor and self._has_served):
                scratch.renew(self._scratch)  # a cleaner may have removed it since the last call
            yield from frames

    def _send(self, message: NamedTuple) -> None:
        self.channel.send(messages.encode(message))

    def _send_progress(self, attempt: int, value: bytes) -> None:
        self._send(messages.CallProgress(attempt, value))

    def _on_sigterm(self, *_: object) -> None:
        if not self.in_user_code:
            self._die()
        if not self.is_terminated:  # a second one would cut the clean-up short
            self.is_terminated = True
            self.channel.raise_between_frames(Cancelled)

    def _on_call_cancelled(self, path: str, *_: object) -> None:
        """The signal may come late, so the file says which call is meant."""
        with suppress(OSError, ValueError), open(path) as file:
            self._cancelled = int(file.read())
        if self.in_user_code and self._cancelled == self.running.attempt:
            self.channel.raise_between_frames(Cancelled)

    def _die(self) -> NoReturn:
        self._clean_up()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        signal.raise_signal(signal.SIGTERM)
        os._exit(1)

    def _run_user_code(self, function: Callable[..., object], *arguments: Any) -> tuple[bool, Any]:
        """Returns whether it succeeded, and its result or its exception."""
        try:
            try:
                self.in_user_code = True
                outcome = True, function(*arguments)
            finally:
                self.in_user_code = False
        except BaseException as error:
            outcome = False, error
        self.leave_if_due(*outcome)
        return outcome

    def leave_if_due(self, ok: bool, value: Any) -> None:
        """Call it as soon as the user's code has ended."""
        if os.getpid() != self._pid:  # it forked, and the child came back here
            forks.leave(ok, value)
        if self.is_terminated and isinstance(value, Cancelled | Failure):
            self._die()

    def _set_up(self, setup: WorkerSetup) -> bool:
        self._calls_left, memory = setup.max_tasks, setup.memory
        outcomes.are_durable = setup.durable
        if setup.is_actor:
            self._is_actor, path = True, f"{setup.crash_file}{messages.CANCEL_SUFFIX}"
            signal.signal(signal.SIGIO, partial(self._on_call_cancelled, path))
        self._has_notes = bool(setup.number)  # an agent of version 0.1.0 takes none
        if not self._external:
            shutdown.forget_inherited()
        try:
            self.logs = output.Logs(setup.logs, self._blobs) if setup.logs else None
            output.keep_through_crashes(setup.crash_file, is_captured=bool(setup.logs))
        except OSError as failure:
            _give_up(self.channel, failure)
        if setup.umask is not None:
            os.umask(setup.umask)
        limits.apply(changed := limits.changes(setup.limits))
        ok, error = self._run_user_code(self._initialize, setup)
        if not ok and _is_short(error) and not self._is_in_initializer:
            if not limits.may_have_caused(changed, error):
                _give_up(self.channel, error)
            # No wait would help, as the next worker gets the same limits.
            error.add_note(f"{shortage.describe(error)}; raise it where the job is submitted")
        output.flush()
        if self.is_terminated:
            self._die()
        if ok:
            self.meter = UsageMeter(memory)
            self._send(messages.WorkerReady())
        else:
            self._send(messages.InitializerFailed(describe(error)))
        return ok

    def _initialize(self, setup: WorkerSetup) -> None:
        surroundings.enter(setup, self._scratch, is_external=self._external)
        changes.replace_functions()
        self.baseline = reset.Baseline(setup.result_prefix)
        relay = self.channel.relay if setup.number else lambda *_: None
        self._namespace = namespace.Namespace(setup, self.baseline, relay, self._external)
        initializer, finalizer = self._namespace.prepare()
        self._is_in_initializer = True
        self._namespace.initialize(initializer)
        self._is_in_initializer, self._finalizer = False, finalizer
        if setup.initializer is not None or setup.preload or setup.imports_script:
            self.tree.spare_members()
        self._namespace.child.has_own_session = False  # if the initializer made it, it is to stay
        self.baseline.take()

    def _serve(self, attempt: int, job: int, number: int, *call: Any) -> bool:
        """Takes the fields of a call's frame. Returns False if it was the worker's last."""
        began, self._is_first, self._has_served = time.monotonic(), not self._has_served, True
        self.baseline.name_job(attempt, job, number)
        self.running.attempt, self.has_begun = attempt, False
        outcome = [*self._run_user_code(self._call, *call)]
        sends_first = self._may_send_first(began, *outcome)
        result, has_more = self.conclude(attempt, began, outcome, resets=not sends_first)
        self._send_result(result)
        if sends_first:
            self.reset_or_end()
        return has_more

    def _may_send_first(self, began: float, ok: bool, value: object) -> bool:
        """Whether the result is the same whatever the call has changed, and worth hurrying."""
        return (
            ok and type(value) in NUMBERS and time.monotonic() - began < _BRIEF_S
            and not (self._is_actor or self._is_redirected or self._calls_left or watch.is_active)
            and (self.logs is None or self.logs.are_empty())
        )  # fmt: skip

    def _serve_range(
        self,
        attempt: int,
        job: int,
        number: int,
        code: Stored,
        calls: list[bytes],
        reusable: bool,
        update: tuple[Stored | None, Stored | None] | None,
        held_path: str | None,
    ) -> bool:
        """Takes the fields of a range's frame. Returns False if a call was the worker's last."""
        if held_path and not self._ranges:
            with suppress(OSError, ValueError):
                from sexton.worker.ranges import RangeRunner

                self._ranges = RangeRunner(self, held_path)
        for at, arguments in enumerate(calls):
            if not self.claims.claim(attempt + at):
                break
            if self._ranges and self._has_served:
                self._is_first = False
                self.baseline.name_job(attempt + at, job + at, number)
                return self._ranges.run(attempt + at, job + at, code, calls[at:], reusable, update)
            call = code, arguments, reusable, None, False, update
            if not self._serve(attempt + at, job + at, number, *call):
                return False
            update = None
        return True

    def reset_or_end(self) -> None:
        """After calls whose results have been sent without a reset."""
        if not self.baseline.restore():
            self._clean_up()
            os._exit(0)

    def end_range(self) -> None:
        output.flush()
        self.reset_or_end()
        scratch.renew(self._scratch)

    def conclude(
        self, attempt: int, began: float, outcome: list[Any], *, resets: bool = True
    ) -> tuple[Frame, bool]:
        """Resets the process after a call. Returns its result, and whether it can take more calls.

        It takes the value out of `outcome`, so that it holds the last reference to it.
        """
        value, ok, running, is_first = outcome.pop(), outcome.pop(), self.running, self._is_first
        if not (self.has_begun or (self._is_actor and not is_first)):
            self._hand_back_if_short(value, is_first)
        if running.at_end:
            running.end()
        running.attempt = 0
        output.flush()
        if self._is_redirected and not self._is_actor:
            self._is_redirected = False
            output.set_redirected(stdout=False)
        restored = self._is_actor or not resets or self.baseline.restore()
        ok, stored, error = self._store(attempt, ok, value)
        is_unpicklable = stored is None and not isinstance(value, Failure)
        exit_code = value.code if type(value) is SystemExit and type(value.code) is int else None
        del value  # a destructor may end a process
        leftovers = 0
        if not self._is_actor:  # whose processes, files and settings are its state
            try:
                leftovers = self.tree.count_leftovers()
            except OSError:  # it cannot look, so its keeper will
                restored = False
            if restored and not leftovers:
                scratch.renew(self._scratch)
        if self._calls_left is not None:
            self._calls_left -= 1
        last = bool(leftovers) or self._calls_left == 0 or self.is_terminated or not restored
        printed = self.logs.take(attempt) if self.logs else None
        usage = self.meter.read(time.monotonic() - began)
        if not (last or self._is_actor):
            last = self.meter.is_bloated() or self._namespace.child.has_own_session
        result = (RESULT, attempt, usage, ok, stored, error, leftovers, last, printed)
        if (watch.is_active or is_unpicklable or exit_code) and self._has_notes:
            result += (watch.take_notes(), is_unpicklable, exit_code)  # type: ignore[assignment]
        return result, not last

    def _store(self, attempt: int, ok: bool, value: Any) -> tuple[bool, Stored | None, str]:
        return store(attempt, ok, value, self._blobs)

    def _send_result(self, result: Frame) -> None:
        self.channel.send(result)

    def _hand_back_if_short(self, failure: BaseException, is_first: bool) -> None:
        """The call could not be loaded. What a new worker's own limits refuse, all would."""
        error = failure.__cause__ if isinstance(failure, Failure) else failure
        if _is_short(error) and not (is_first and error.errno in (errno.EMFILE, errno.ENOMEM)):
            self._clean_up()
            _give_up(self.channel, error)

    def _call(self, *call: Any) -> object:
        if not self._is_actor:
            self.baseline.enter_directory()
        return self.load_and_call(*call)

    def cached_function(self, code: Stored) -> Callable[..., Any] | None:
        is_ready = self._cached and self._cached[0] == code and not variables.is_loading
        return self._cached[1] if self._cached and is_ready else None

    def load_and_call(
        self,
        code: Stored,
        arguments: Stored,
        reusable: bool,
        cwd: bytes | None = None,
        in_scratch: bool = False,
        update: tuple[Stored | None, Stored | None] | None = None,
        output_paths: output_files.OutputPaths | None = None,
        values: Sequence[Sequence[Stored]] = (),
    ) -> object:
        if update:
            self._namespace.update(*update)
            self.baseline.take()
        if output_paths:  # before the function is loaded, as its imports may print
            self._redirect(output_paths)
        if variables.is_loading:  # the last load failed, or an import brought settings
            variables.end_loading()
        modules = len(sys.modules)
        if self._cached and self._cached[0] == code and not update:
            function = self._cached[1]
        else:
            self._cached = None
            function = self._load(code, "function")
            if reusable:
                self._cached = code, function
        job_arguments.values = values
        args, kwargs = self._load(arguments, "arguments")
        if variables.is_loading:
            variables.end_loading()
        if (
            self.is_terminated or self._cancelled == self.running.attempt
        ):  # it was swallowed or early
            raise Cancelled
        if len(sys.modules) != modules:
            self.baseline.take()  # what a module sets up as it is imported is meant to stay
        if cwd is not None:
            try:
                os.chdir(cwd)
            except OSError as error:
                raise Failure(f"cannot enter the directory {os.fsdecode(cwd)!r}") from error
            if in_scratch:
                os.environb[b"SEXTON_SCRATCH"] = cwd
        self.has_begun = True
        return coroutines.result_of(function(*args, **kwargs))

    def _redirect(self, paths: output_files.OutputPaths) -> None:
        try:
            with output_files.opened(paths, {}) as fds:
                self._is_redirected = True
                output.set_redirected(stdout=1 in fds)
                self.baseline.redirect(fds)
        except output_files.OutputFileError as error:
            raise Failure(str(error)) from error.__cause__

    def _load(self, stored: Stored, what: str) -> Any:
        try:
            return shortage.retry(namespace.load, stored)
        except Exception as error:
            where = f"the worker on node {os.environ.get('SEXTON_NODE')}"
            raise Failure(f"its {what} could not be unpickled in {where}") from error
