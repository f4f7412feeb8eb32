"""Starts a cluster of two worker processes on loopback."""

import json

import pytest
from support import finish, free_ports, launch


@pytest.fixture
def workers():
    """Starts one process for each list of arguments, in a cluster of two."""
    started = []

    def start(*argvs, slurm=False, folders=(".", ".")):
        ports = free_ports(2)
        addresses = [f"127.0.0.1:{port}" for port in ports]
        for index, argv in enumerate(argvs):
            task = {"type": "worker", "index": index}
            env = {"TF_CONFIG": json.dumps({"cluster": {"worker": addresses}, "task": task})}
            if slurm:
                env = slurm_variables(index)
                argv = [*argv, "strategy=multi_worker", f"strategy.port={min(ports[0], 65000)}"]
            started.append(launch(*argv, env=env, cwd=folders[index]))
        return started[-len(argvs) :]

    yield start
    for process in started:
        process.kill()
        process.wait()


def slurm_variables(rank):
    names = {"STEP_NUM_TASKS": 2, "STEP_NODELIST": "localhost", "STEP_TASKS_PER_NODE": 2}
    names |= {"JOB_ID": 7, "NODEID": 0, "PROCID": rank, "LOCALID": rank}
    return {f"SLURM_{name}": str(value) for name, value in names.items()}


def all_end_with(status, processes, timeout=300):
    outcomes = [finish(process, timeout) for process in processes]
    assert [code for code, _ in outcomes] == [status] * len(processes), outcomes
    assert not any("Traceback" in output for _, output in outcomes), outcomes
    return [output for _, output in outcomes]
