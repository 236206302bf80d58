"""Which variables reach a job, and which of them are written down."""

import base64
import os
import random
import string
import uuid

import pytest

from notebook_slurm.config import environment, secrets
from notebook_slurm.store.folder import Spec

ORDINARY = {
    "PATH": "/opt/spack/gcc-12-abcdefgh1234567890abcdefgh/bin",
    "TOKENIZERS_PARALLELISM": "no",
    "MAX_NEW_TOKENS": "128",
    "PAD_TOKEN_ID": "0",
    "PIN_MEMORY": "1",
    "NCCL_IB_PKEY": "0x7fff",
    "OLDPWD": "/",
    "USE_AUTH": "false",
    "NUM_PASSES": "three",
    "GIT_AUTHOR_NAME": "a name",
    "KEYBOARD_LAYOUT": "us",
    "GOOGLE_APPLICATION_CREDENTIALS": os.devnull,
    "RUN_NAME": "resnet50_imagenet_baseline_v2",
    "MODEL": "meta-llama/Meta-Llama-3-8B-Instruct",
    "LOADEDMODULES": "GCCcore/12.3.0:cuDNN/8.9.2.26-CUDA-12.1.1:Python-bundle-PyPI/2023.06-GCCcore-12.3.0",
    "_ModuleTable001_": base64.b64encode(b'_ModuleTable_ = { MTversion = 3, family = {}, mT = { gcc = "12" }').decode(),
    "BASH_FUNC_module%%": '() { eval "$($LMOD_CMD shell "$@")"; local __lmod_my_status_0123456789; }',
}
SECRET = {
    "HF_TOKEN": "x",
    "API_TOKENS": "a,b",
    "WANDB_API_KEY": "x",
    "OPENAI_APIKEY": "x",
    "awsSecretAccessKey": "x",
    "PGPASSWORD": "1234",
    "DB_PASS": "1234",
    "SLACK_WEBHOOK_URL": "x",
    "MYSQL_PWD": "x",
    "LDAP_BINDPW": "x",
    "CONNECTION": "Server=db;Pwd=x",
    "HEADERS": "Authorization: Bearer abc.def",
    "OTEL_EXPORTER_OTLP_HEADERS": "api-key=abc",
    "URL": "https://me:pw@host",
    "ODD": str(uuid.UUID(int=2**127 // 3)),
}


def test_only_what_cannot_be_secret_is_recorded():
    assert environment.recordable(ORDINARY | SECRET) == (ORDINARY, sorted(SECRET))


@pytest.mark.parametrize(
    ("alphabet", "length"),
    [
        ("0123456789abcdef", 32),
        (string.ascii_lowercase + string.digits, 40),
        (string.ascii_letters + string.digits + "-_", 43),
        (string.ascii_letters + string.digits + "+/", 44),
        (string.ascii_letters, 34),
    ],
)
def test_a_random_token_is_secret_under_any_name(alphabet, length):
    tokens = ["".join(random.Random(seed).choices(alphabet, k=length)) for seed in range(1000)]
    assert [token for token in tokens if not secrets.is_secret("MINE", token)] == []


def test_the_folders_of_the_kernels_own_job_stay_behind(monkeypatch):
    variables = {
        "SLURM_JOB_ID": "4711",
        "TMPDIR": "/local/job.4711",
        "SLURM_TMPDIR": "/fast/slot3",
        "TORCHINDUCTOR_CACHE_DIR": "/local/job.4711/torchinductor_me",
        "TRITON_CACHE_DIR": "/local/job.4711/triton",
        "HF_HOME": "/fast/slot3",
        "SEARCH": "/fast/slot3/bin:/usr/bin:/fast/slot30",
        "RESULTS": "/shared/4711",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    inherited = environment.inherited(local=False)
    assert {name: inherited[name] for name in variables if name in inherited} == {
        "SEARCH": "/usr/bin:/fast/slot30",
        "RESULTS": "/shared/4711",
    }


def test_a_sites_defaults_for_srun_travel_and_a_jobs_description_does_not(monkeypatch):
    monkeypatch.setenv("SLURM_MPI_TYPE", "pmix")
    monkeypatch.setenv("SLURM_CPU_BIND", "none")
    monkeypatch.setenv("SLURM_NTASKS", "4")

    def of_slurm():
        return {name for name in environment.inherited(local=False) if name.startswith("SLURM")}

    assert of_slurm() == {"SLURM_MPI_TYPE", "SLURM_CPU_BIND"}
    monkeypatch.setenv("SLURM_JOB_ID", "4711")
    assert of_slurm() == {"SLURM_MPI_TYPE"}


def test_the_way_to_slurm_is_that_of_whoever_submits(monkeypatch):
    spec = Spec("x", "fit", "/", "python", environment={"SLURM_CONF": "/var/spool/slurmd/conf-cache/slurm.conf"})
    monkeypatch.delenv("SLURM_CONF", raising=False)
    assert environment.for_job(spec, {}) == {}
    monkeypatch.setenv("SLURM_CONF", "/etc/here.conf")
    assert environment.for_job(spec, {}) == {"SLURM_CONF": "/etc/here.conf"}
