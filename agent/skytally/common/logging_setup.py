"""The logging configuration of the command line. `skytally.api` leaves logging to its caller.

Log output is enabled by `--log-level`, or at INFO when standard error is the systemd journal. Otherwise a
command reports its own faults, which log lines would duplicate, so only three kinds of record are written:
CRITICAL ones, errors of libraries, and warnings of `atexit` handlers.

A thread that logs never writes to standard error. It appends to a bounded queue, which a listener thread
drains, so a blocked terminal, pipe or journal cannot stall a flight.
"""

import logging
import os
import re
import sys
import threading
import time
from types import TracebackType

logger = logging.getLogger(__name__)

LOG_LEVELS = {
    "debug": logging.DEBUG,
    "info": logging.INFO,
    "warning": logging.WARNING,
    "error": logging.ERROR,
}
LISTENER_THREAD_NAME = "log-listener"
MAX_QUEUE_BYTES = 1 << 20
MAX_RECORD_CHARACTERS = 1 << 15
SHUTDOWN_TIMEOUT_S = 2.0
"""The total time that the process waits for standard error at exit."""

_PACKAGE = "skytally"
_STDERR_DESCRIPTOR = 2
_SYSLOG_PRIORITIES = ((logging.CRITICAL, 2), (logging.ERROR, 3), (logging.WARNING, 4), (logging.INFO, 6))
_SYSLOG_DEBUG = 7

_URL_PATTERN = re.compile(r"(?<=://)\S+")
_SECRET_PATTERN = re.compile(
    r"((?:password|passwd|pwd|user-pw|token|secret|signature|credential|[?&#]key)=|\bBearer )"
    r"""(?:"[^"\n]*"|'[^'\n]*'|[^\s&]+)""",
    re.IGNORECASE,
)
_CONTROL_CHARACTER_PATTERN = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def redact_secrets(text: str) -> str:
    """Mask URL credentials, bearer tokens and parameters such as `password=` in `text`.

    This is a last defence, for the text of exceptions. Callers must still keep secrets out of their messages.
    """

    def mask_userinfo(match: re.Match[str]) -> str:
        _, separator, location = match[0].rpartition("@")  # a password may itself contain "@" or "/"
        return f"***@{location}" if separator else location

    return _SECRET_PATTERN.sub(r"\1***", _URL_PATTERN.sub(mask_userinfo, text))


class _QueuedStderr:
    """A bounded queue of text, and the listener thread that writes it to standard error.

    `logging.handlers.QueueListener` does not fit: its `stop` has no timeout, and a thread that is blocked in
    `sys.stderr` holds a lock that the interpreter needs at exit. This class writes to the descriptor instead.
    """

    def __init__(self, formatter: logging.Formatter) -> None:
        self._formatter = formatter
        self._encoding, self._encoding_errors = sys.stderr.encoding, sys.stderr.errors or "backslashreplace"
        self._condition = threading.Condition()
        self._queue: list[bytes] = []
        self._queued_bytes = 0
        self._dropped_line_count = 0
        self._is_writing = False
        self._remaining_timeout_s = SHUTDOWN_TIMEOUT_S
        threading.Thread(target=self._run_listener, name=LISTENER_THREAD_NAME, daemon=True).start()

    def enqueue(self, text: str) -> None:
        """Queue `text` without blocking. If the queue is full, drop it and count its lines."""
        data = text.encode(self._encoding, self._encoding_errors)
        with self._condition:
            if self._queued_bytes >= MAX_QUEUE_BYTES:
                self._dropped_line_count += data.count(b"\n")
                return
            self._queue.append(data)
            self._queued_bytes += len(data)
            self._condition.notify_all()

    def drain(self) -> None:
        """Wait until the queue is written. All calls together wait for at most `SHUTDOWN_TIMEOUT_S`."""
        with self._condition:
            start_s = time.monotonic()
            self._condition.wait_for(lambda: not (self._queue or self._is_writing), self._remaining_timeout_s)
            self._remaining_timeout_s -= time.monotonic() - start_s

    def _run_listener(self) -> None:
        unreported_count = 0
        while True:
            with self._condition:
                self._is_writing = False
                self._condition.notify_all()
                self._condition.wait_for(lambda: self._queue)
                self._is_writing = True
                batch, self._queue, self._queued_bytes = self._queue, [], 0
                unreported_count += self._dropped_line_count
                self._dropped_line_count = 0
            for data in batch:
                if not self._write_all(data):
                    unreported_count += data.count(b"\n")
            if unreported_count and self._write_all(self._format_drop_report(unreported_count)):
                unreported_count = 0

    def _format_drop_report(self, line_count: int) -> bytes:
        message = "Dropped %d log lines, because standard error was blocked"
        record = logging.LogRecord(__name__, logging.WARNING, __file__, 0, message, (line_count,), None)
        return f"{self._formatter.format(record)}\n".encode()

    @staticmethod
    def _write_all(data: bytes) -> bool:
        """Write `data` to standard error. Return False on an error, which cannot itself be logged."""
        try:
            while data:
                data = data[os.write(_STDERR_DESCRIPTOR, data) :]
        except OSError:
            return False
        return True


class _RedactingFormatter(logging.Formatter):
    """Format a record and its traceback without secrets or control characters.

    For the journal, each line starts with its syslog priority, and the journal adds the timestamp.
    """

    def __init__(self, is_journal: bool) -> None:
        prefix = "" if is_journal else "%(asctime)s %(levelname)s "
        super().__init__(prefix + "%(name)s: %(message)s")
        self._is_journal = is_journal

    def format(self, record: logging.LogRecord) -> str:
        text = redact_secrets(super().format(record))
        if len(text) > MAX_RECORD_CHARACTERS:  # after redaction, which needs the complete URL
            half = MAX_RECORD_CHARACTERS // 2
            text = f"{text[:half]} [truncated] {text[-half:]}"
        text = _CONTROL_CHARACTER_PATTERN.sub(lambda match: f"\\x{ord(match[0]):02x}", text)
        if not self._is_journal:
            return text
        priority = next(
            (value for level, value in _SYSLOG_PRIORITIES if record.levelno >= level), _SYSLOG_DEBUG
        )
        return "\n".join(f"<{priority}>{line}" for line in text.split("\n"))


class _StderrHandler(logging.Handler):
    """The root logger's handler. It selects records, formats them and queues them."""

    def __init__(self, is_journal: bool) -> None:
        formatter = _RedactingFormatter(is_journal)
        self.output = _QueuedStderr(formatter)
        self.is_enabled = False
        self.is_shutting_down = False
        super().__init__()
        self.setFormatter(formatter)
        self.addFilter(self._should_emit)

    def emit(self, record: logging.LogRecord) -> None:
        try:
            text = self.format(record)
        except Exception as error:  # `handleError` would block on stderr, and print the arguments unredacted
            text = (
                f"Cannot format the log record of {record.pathname}:{record.lineno}: {type(error).__name__}"
            )
        self.output.enqueue(text + "\n")
        if self.is_shutting_down:  # `os._exit` may follow at any time
            self.output.drain()

    def _should_emit(self, record: logging.LogRecord) -> bool:
        if record.name.partition(".")[0] != _PACKAGE:
            # Below WARNING, amqtt, uvicorn, paho and botocore log packets, URLs and headers with credentials.
            # The check is here because a library may lower the level of its own logger.
            return record.levelno >= (logging.WARNING if self.is_enabled else logging.ERROR)
        is_exit_handler = self.is_shutting_down and record.thread == threading.main_thread().ident
        return self.is_enabled or is_exit_handler or record.levelno >= logging.CRITICAL


_handler: _StderrHandler | None = None


def start_logging() -> None:
    """Install the handler and start its listener thread, once per process.

    The thread starts even if log output stays disabled, because an `atexit` handler cannot start one.
    """
    global _handler
    if _handler or sys.stderr is None:  # with stderr closed, descriptor 2 may belong to any file
        return
    is_journal = _is_stderr_journal()
    try:
        _handler = _StderrHandler(is_journal)
    except RuntimeError:  # no thread can be started; the command still reports its own errors
        return
    logging.getLogger().addHandler(_handler)
    if is_journal:
        set_log_level(logging.INFO)


def set_log_level(level: int) -> None:
    """Enable log output at `level` and above. Do nothing unless `start_logging` has been called."""
    if _handler is None:
        return
    _handler.is_enabled = True
    _handler.setLevel(level)
    logging.getLogger(_PACKAGE).setLevel(level)
    # These would otherwise write to stderr directly: blocking, unredacted and without a priority.
    logging.captureWarnings(True)
    sys.excepthook = _log_uncaught_exception
    threading.excepthook = _log_thread_exception


def is_log_output_enabled() -> bool:
    """Return whether a log level was set, by the user or because standard error is the journal."""
    return _handler is not None and _handler.is_enabled


def enqueue_text(text: str) -> None:
    """Queue `text` verbatim for standard error, in order with the log lines. Requires `start_logging`."""
    assert _handler is not None
    _handler.output.enqueue(text)


def begin_shutdown() -> None:
    """Drain the queue, now and after each later record, for at most `SHUTDOWN_TIMEOUT_S` in total.

    The listener keeps running, so that records of `atexit` handlers are written in any handler order.
    """
    if _handler:
        _handler.is_shutting_down = True
        _handler.output.drain()


def _is_stderr_journal() -> bool:
    """Compare JOURNAL_STREAM with stderr, since a terminal in a desktop session inherits the variable too."""
    status = os.fstat(_STDERR_DESCRIPTOR)
    return os.environ.get("JOURNAL_STREAM") == f"{status.st_dev}:{status.st_ino}"


def _log_uncaught_exception(
    error_type: type[BaseException], error: BaseException, traceback: TracebackType | None
) -> None:
    logger.critical("Uncaught exception", exc_info=(error_type, error, traceback))


def _log_thread_exception(arguments: threading.ExceptHookArgs) -> None:
    if arguments.exc_type is not SystemExit:
        thread_name = arguments.thread.name if arguments.thread else "unknown"
        logger.critical("Uncaught exception in thread %s", thread_name, exc_info=arguments.exc_value)
