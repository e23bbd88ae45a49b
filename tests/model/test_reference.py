import numpy as np
import pytest
import torch

from errnet_trt.contract import OUTPUTS
from errnet_trt.images.preprocessing import load_input_pixels, to_model_input
from errnet_trt.model.checkpoint import get_used_state
from errnet_trt.model.weights import create_network, load_network
from errnet_trt.runners import open_runner
from tests.support.models import make_synthetic_pixels


@pytest.mark.full
def test_network_reproduces_the_authors_outputs(shared_directory, trained_weights):
    expected = np.load(shared_directory / "reference/outputs.npz")
    pixels = np.stack(
        [load_input_pixels(shared_directory / "data/COD10K/Test/Image" / name)[0] for name in expected["photos"]]
    )
    actual = open_runner(trained_weights).run_pixels(pixels)
    for name in OUTPUTS:
        np.testing.assert_allclose(actual[name][:, 0, ::3, ::3], expected[name], atol=1e-4, rtol=0)


def test_state_dict_matches_the_authors_checkpoint_keys(shared_directory):
    rows = (
        line.split("\t") for line in (shared_directory / "reference/checkpoint_keys.tsv").read_text().splitlines()[1:]
    )
    expected = {key: shape for key, shape in rows if "num_batches" not in key and ".fc." not in key}
    state = get_used_state(create_network("released", "resnet50"))
    assert {key: "x".join(map(str, value.shape)) for key, value in state.items()} == expected


@pytest.mark.parametrize("width", ["narrow", pytest.param("full", marks=pytest.mark.full)])
def test_random_weights_are_seeded_untrained_and_have_realistic_activations(width):
    torch.manual_seed(5)
    initial_rng_state = torch.get_rng_state()
    (network, info), (second_network, _) = load_network(), load_network()
    assert torch.equal(initial_rng_state, torch.get_rng_state())
    assert not info.trained
    assert all(torch.equal(value, second_network.state_dict()[key]) for key, value in network.state_dict().items())
    max_activations = []
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.register_forward_hook(lambda _, __, output: max_activations.append(float(output.abs().max())))
    with torch.no_grad():
        outputs = network(torch.from_numpy(to_model_input(make_synthetic_pixels(4), "float")))
    assert min(max_activations) > 0.1 and max(max_activations) < 200
    for maps in outputs:
        assert 0.03 < (maps > 0.5).float().mean() < 0.9
        assert (maps[0] - maps[1]).abs().mean() > 0.05
