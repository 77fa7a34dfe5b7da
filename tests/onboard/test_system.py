"""Board sensors, systemd notifications and thread failures."""

import threading

from skytally.onboard import system


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


def test_missing_sensors_read_as_none(tmp_path):
    assert system.read_temperature_c(tmp_path) is None
    assert system.is_throttled(tmp_path) is None


def test_temperature_is_maximum_of_valid_zones(tmp_path):
    readings = (48_500, 61_000, 100_000, "")
    write_files(tmp_path, {f"class/thermal/thermal_zone{n}/temp": value for n, value in enumerate(readings)})
    assert system.read_temperature_c(tmp_path) == 61


def test_pi_throttling_ignores_past_events(tmp_path):
    for flags, expected in (("50000", False), ("50005", True)):
        write_files(tmp_path, {"devices/platform/soc/soc:firmware/get_throttled": flags})
        assert system.is_throttled(tmp_path) is expected


def test_active_fan_is_not_throttling(tmp_path):
    devices = {"0/type": "pwm-fan", "0/cur_state": 3, "1/type": "cpufreq-cpu0", "1/cur_state": 0}
    write_files(tmp_path, {f"class/thermal/cooling_device{name}": value for name, value in devices.items()})
    assert system.is_throttled(tmp_path) is False


def test_repeated_notify_failure_is_logged_once(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("NOTIFY_SOCKET", str(tmp_path / "missing.sock"))
    for _ in range(3):
        system.notify_systemd("WATCHDOG=1")
    assert [(record.message, bool(record.exc_info)) for record in caplog.records] == [
        ("Cannot notify systemd", True)
    ]


def test_thread_failure_is_captured_and_passed_to_previous_hook(monkeypatch):
    hook_calls = []
    monkeypatch.setattr(threading, "excepthook", hook_calls.append)
    with system.capture_thread_failures() as failures:
        thread = threading.Thread(target=lambda: 1 / 0, name="worker")
        thread.start()
        thread.join()
    assert failures == ["The agent's worker thread died: ZeroDivisionError: division by zero"]
    assert [args.exc_type for args in hook_calls] == [ZeroDivisionError]
