"""The settings that keep a Ray on this machine from talking to any other. They must be set before Ray is imported."""

from pathlib import Path


def environment(home: Path) -> dict[str, str]:
    # Even with usage reports off, a head node asks the clouds' metadata addresses where it is, unless this file exists.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "disabled:",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too: the node's address is 127.0.0.1
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        # The head forks a process for each ray:// connection, which gRPC's fork handlers crash on a busy machine.
        "GRPC_ENABLE_FORK_SUPPORT": "0",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_DEFAULT_REGION": "us-east-1",
        "DAGSTER_DISABLE_TELEMETRY": "1",
    }
