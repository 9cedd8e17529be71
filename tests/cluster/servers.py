"""How the tests start MinIO and Ray, on this machine or on hosts of their own."""

import os
import platform
import time

SECRET = "a-secret-that-must-not-travel"
QUICK_TO_NOTICE = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 500,
    "health_check_timeout_ms": 3000,
    "health_check_failure_threshold": 3,
}


def until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return value


def minio_settings(address):
    """The environment in which clients find the server."""
    return {"AWS_ACCESS_KEY_ID": "tests", "AWS_SECRET_ACCESS_KEY": SECRET, "AWS_ENDPOINT_URL": f"http://{address}"}


def minio_command(folder, address):
    settings = ["UPDATE=off", "BROWSER=off", "CALLHOME_ENABLE=off", "ROOT_USER=tests", f"ROOT_PASSWORD={SECRET}"]
    emulator = [] if platform.machine() == "x86_64" else ["qemu-x86_64-static"]
    server = [os.environ["MINIO"], "server", str(folder), "--address", address, "--quiet"]
    return ["env", *(f"MINIO_{setting}" for setting in settings), *emulator, *server]


def minio_client():
    """Returns once the server answers."""
    import boto3

    client = boto3.Session().client("s3")

    def answers():
        try:
            return client.list_buckets()
        except Exception:
            time.sleep(0.3)

    until(answers)
    return client
