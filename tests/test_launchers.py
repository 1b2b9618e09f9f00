import pytest

from stager.errors import UsageError
from stager.launchers import detect_rendezvous, detect_shard, launch_of

PROCESSES = "RANK=21 WORLD_SIZE=32 LOCAL_RANK=5"


def environment(text):
    return dict(word.split("=") for word in text.split())


@pytest.mark.parametrize(
    "variables",
    [
        "GROUP_RANK=2 GROUP_WORLD_SIZE=4",
        "SLURM_NODEID=2 SLURM_STEP_NUM_NODES=4 SLURM_JOB_NUM_NODES=9",
        "NODE_RANK=2 AZUREML_NODE_COUNT=4",
        "NODE_RANK=2 STAGER_NODE_COUNT=4",
        "JOB_COMPLETION_INDEX=2 STAGER_NODE_COUNT=4",
        "GROUP_RANK=2 GROUP_WORLD_SIZE=4 SLURM_NODEID=0 SLURM_STEP_NUM_NODES=4",
        "NODE_RANK=0 SLURM_NODEID=2 SLURM_STEP_NUM_NODES=4",
        "STAGER_SHARD=2/4 GROUP_RANK=2 GROUP_WORLD_SIZE=4",
        "STAGER_SHARD=2/4 GROUP_RANK=0 GROUP_WORLD_SIZE=1 WORLD_SIZE=2",
        "STAGER_SHARD=2/4 NODE_RANK=0",
    ],
)
def test_auto_is_the_node_and_not_the_process(variables):
    assert str(detect_shard(environment(f"{PROCESSES} {variables}"))) == "2/4"


@pytest.mark.parametrize(
    ("variables", "said"),
    [
        ("", "no sign of"),
        ("OMPI_COMM_WORLD_NODE_RANK=1 OMPI_COMM_WORLD_SIZE=8", "no sign of"),
        ("JOB_COMPLETION_INDEX=1", "Set STAGER_NODE_COUNT"),
        ("NODE_RANK=1", "Set STAGER_NODE_COUNT"),
        ("SLURM_NODEID=0 SLURM_JOB_NUM_NODES=4", "start it with srun"),
        ("GROUP_RANK=4 GROUP_WORLD_SIZE=4", "GROUP_RANK='4'"),
        (
            "NODE_RANK=1 AZUREML_NODE_COUNT=2 STAGER_NODE_COUNT=4",
            "COUNT=4 and AZUREML_NODE_COUNT=2",
        ),
        ("JOB_COMPLETION_INDEX=1 STAGER_NODE_COUNT=4 PET_NNODES=2", "and PET_NNODES=2"),
        ("NODE_RANK=0 STAGER_NODE_COUNT=4 WORLD_SIZE=2", "WORLD_SIZE=2"),
        ("STAGER_SHARD=0/4 WORLD_SIZE=2", "WORLD_SIZE=2"),
        ("STAGER_SHARD=0/4 SLURM_NODEID=0 SLURM_STEP_NUM_NODES=2", "launcher's 0/2"),
        ("STAGER_SHARD=0/2 GROUP_RANK=1 GROUP_WORLD_SIZE=2", "launcher's 1/2"),
        ("GROUP_RANK=x GROUP_WORLD_SIZE=4", "GROUP_RANK='x'"),
        ("SLURM_NODEID=0 SLURM_STEP_NUM_NODES=2 NODE_RANK=1 AZUREML_NODE_COUNT=2", "cannot choose"),
    ],
)
def test_auto_never_guesses(variables, said):
    with pytest.raises(UsageError, match=said) as refusal:
        detect_shard(environment(f"{PROCESSES} {variables}"))
    assert "--shard K/N" in str(refusal.value)


def test_each_torchrun_attempt_is_a_launch_of_its_own():
    def launch(attempt, rank):
        error_file = f"/tmp/torchelastic_x/none_y/attempt_{attempt}/{rank}/error.json"
        return launch_of({"LOCAL_RANK": str(rank), "TORCHELASTIC_ERROR_FILE": error_file})[0]

    assert launch(0, 0) == launch(0, 1) != launch(1, 0)
    assert launch_of({"LOCAL_RANK": "1"})[0] is None


NODE = {"NODE_RANK": "1", "STAGER_NODE_COUNT": "4", "MASTER_ADDR": "head"}
SLURM = {"SLURM_NODEID": "1", "SLURM_STEP_NUM_NODES": "4"}


@pytest.mark.parametrize(
    ("environ", "store"),
    [
        (NODE, ("head", 29618, False)),
        (NODE | {"MASTER_PORT": "65500"}, ("head", 65382, False)),
        (NODE | {"STAGER_REPLICATE_PORT": "7000"}, ("head", 7000, False)),
        (NODE | {"MASTER_PORT": "80", "TORCHELASTIC_USE_AGENT_STORE": "True"}, ("head", 80, True)),
        (SLURM | {"SLURM_STEP_NODELIST": "gpu[03-05,09]-ib,big1"}, ("gpu03-ib", 29618, False)),
        (SLURM | {"SLURM_STEP_NODELIST": "big1,gpu[1-3]"}, ("big1", 29618, False)),
    ],
)
def test_where_nodes_meet(environ, store):
    assert detect_rendezvous(environ)[:5] == (1, 4, *store)


@pytest.mark.parametrize(
    ("environ", "cause"),
    [({}, "no sign of torchrun"), (SLURM, "no MASTER_ADDR"), (NODE | {"MASTER_PORT": "x"}, "port")],
)
def test_what_replication_lacks_is_named(environ, cause):
    with pytest.raises(UsageError, match=f"--replicate .*{cause}"):
        detect_rendezvous(environ)
