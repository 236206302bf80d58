"""The warning for code that chose its device in a kernel that has no GPU."""


def test_a_device_that_was_chosen_on_the_login_node_is_named(kernel):
    kernel.run("""
import torch, notebook_slurm as ns
device = "cuda" if torch.cuda.is_available() else "cpu"
class Settings:
    use_cuda = torch.cuda.is_available()
    load_to = "cpu"
def train():
    return torch.ones(1, device=device), Settings
""")
    run = kernel.run("run = ns.submit(train, gpus=1).wait()").text
    assert "train -> device is 'cpu', and train -> Settings.use_cuda is False, as it was set here" in run
    assert "the job holds GPUs, and none had been seen in use" in kernel.value("run.history[-2]")
    assert kernel.run("ns.submit(train).wait();").text == ""
