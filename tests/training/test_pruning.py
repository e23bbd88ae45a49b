"""Unit tests of the pruning stages, each against a slower reference computation."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from errnet_trt.images.preprocessing import to_model_input
from errnet_trt.model.layers import downscale_image, resize_like
from errnet_trt.model.weights import create_network, load_network
from errnet_trt.model.widths import get_widths
from errnet_trt.training.pruning import selection
from errnet_trt.training.pruning.augmentation import augment_images
from errnet_trt.training.pruning.distillation import Distiller, compute_feature_loss, compute_map_loss
from errnet_trt.training.pruning.groups import BLOCK_SIZE, ChannelGroups
from errnet_trt.training.pruning.moments import measure_moments
from errnet_trt.training.pruning.recipe import OUTPUT_WEIGHTS, PruningRecipe
from errnet_trt.training.pruning.refit import refit_convolutions
from errnet_trt.training.pruning.selection import select_channels
from errnet_trt.training.pruning.student import remove_channels
from errnet_trt.training.pruning.tracing import TracedNetwork
from tests.support.models import make_synthetic_pixels

SMALL_SIDE = 96
deterministic_examples = settings(deadline=None, derandomize=True, database=None, max_examples=20)


@pytest.fixture(scope="module")
def images():
    return downscale_image(torch.from_numpy(to_model_input(make_synthetic_pixels(24), "float")), SMALL_SIDE)


@pytest.fixture
def teacher(narrow_weights):
    torch.manual_seed(0)
    return load_network(narrow_weights)[0].requires_grad_(False)


def compute_output_error(student, teacher, images):
    with torch.no_grad():
        actual, expected = (TracedNetwork(network, SMALL_SIDE)(images)[1][-1] for network in (student, teacher))
    return float((actual - expected).square().mean())


def test_batch_norm_folding_preserves_logits(teacher, images):
    for actual, expected in zip(
        TracedNetwork(teacher, SMALL_SIDE)(images[:2])[1], teacher.compute_logits(images[:2]), strict=True
    ):
        torch.testing.assert_close(resize_like(actual, expected), expected, atol=1e-3, rtol=0)


def test_channel_groups_and_mac_count(teacher, unoptimized_graph):
    groups = ChannelGroups(TracedNetwork(teacher, 352))
    group = {conv.name: groups.layout[node][0] for node, conv in groups.traced.convs.items()}
    assert group["resnet.layer3.0.conv3"] == group["resnet.layer3.0.downsample.0"] != group["resnet.layer3.0.conv2"]
    assert group["sea.conv2h.conv"] == group["sea.conv2v.conv"] != group["sea.conv1h.conv"] == group["sea.conv3h.conv"]
    assert group["resnet.layer4.0.conv3"] in groups.prunable  # Although it is gated, pooled and concatenated.
    assert group["ASPP_Global.bottleneck"] not in groups.prunable
    padding_tap_macs, attention_macs = 2 * 8 * 121 * 256 * 64, 121 * 121 * (8 + 32)
    assert groups.count_macs(groups.widths) == unoptimized_graph.flops // 2 - padding_tap_macs - attention_macs


@deterministic_examples
@given(st.integers(0, 2**32), st.lists(st.integers(1, 3), min_size=1, max_size=3))
def test_incremental_cost_matches_a_direct_least_squares_fit(seed, block_sizes):
    rng = np.random.default_rng(seed)
    values, gradients = (torch.tensor(np.cov(rng.normal(size=(12, 12)) @ rng.normal(size=(12, 60)))) for _ in range(2))
    order = torch.tensor(rng.permutation(12))

    def compute_residual(removed_count):
        retained = order[removed_count:]
        residual = values - values[:, retained] @ torch.linalg.solve(values[retained][:, retained], values[retained])
        return float((residual * gradients).sum())

    moments, removed_count = selection._ResidualMoments(values.inverse(), gradients.clone()), sum(block_sizes)
    for block in order[:removed_count].split(block_sizes):
        moments.remove_channels(block)
    assert float(moments.compute_costs(order[removed_count, None])) == pytest.approx(
        compute_residual(removed_count + 1) - compute_residual(removed_count), 1e-4
    )


def test_duplicate_channels_are_removed_first_without_output_error(teacher, images):
    block = teacher.resnet.layer3[0]
    for tensor in (block.conv1.weight, block.bn1.weight, block.bn1.bias, block.bn1.running_mean, block.bn1.running_var):
        tensor[BLOCK_SIZE:] = tensor[:BLOCK_SIZE]
    groups = ChannelGroups(TracedNetwork(teacher, SMALL_SIDE))
    moments = measure_moments(groups, [images.clone()], OUTPUT_WEIGHTS, None)
    retained = select_channels(groups, moments, groups.count_macs(groups.widths) - 1)
    (pruned_group,) = (channels for group, channels in retained.items() if len(channels) < groups.widths[group])
    student = remove_channels(teacher, groups, retained, moments)
    assert student.resnet.layer3[0].conv1.out_channels == BLOCK_SIZE and sorted(pruned_group % BLOCK_SIZE) == list(
        range(BLOCK_SIZE)
    )
    assert compute_output_error(student, teacher, images) < 1e-3


def test_refitting_and_distillation_reduce_the_student_error(teacher, images):
    training_images, held_out_images, groups = (
        images[:18],
        images[18:],
        ChannelGroups(TracedNetwork(teacher, SMALL_SIDE)),
    )
    moments = measure_moments(groups, [training_images.clone()], OUTPUT_WEIGHTS, None)
    retained = select_channels(groups, moments, budget := 0.7 * groups.count_macs(groups.widths))
    student = remove_channels(teacher, groups, retained, moments)
    student_groups = ChannelGroups(TracedNetwork(student, SMALL_SIDE))
    assert 0.9 * budget < student_groups.count_macs(student_groups.widths) <= budget
    teacher_widths = get_widths(teacher)
    assert all(
        widths[-1] == teacher_widths[name][-1] or not widths[-1] % BLOCK_SIZE
        for name, widths in get_widths(student).items()
    )
    error_after_removal = compute_output_error(student, teacher, held_out_images)
    refit_convolutions(TracedNetwork(student, SMALL_SIDE), groups, retained, training_images.split(6), None)
    assert compute_output_error(student, teacher, held_out_images) < 0.9 * error_after_removal

    recipe, error_after_refit = (
        PruningRecipe(steps=1000, lr=5e-6, amp=False),
        compute_output_error(student, teacher, held_out_images),
    )
    distiller = Distiller(student, groups.traced, groups, retained, recipe, torch.device("cpu"))
    losses = [float(distiller.run_step(torch.from_numpy(make_synthetic_pixels(2)), step_index=20)) for _ in range(6)]
    assert (
        losses == sorted(set(losses), reverse=True)
        and compute_output_error(student, teacher, held_out_images) != error_after_refit
    )


@pytest.mark.parametrize("target", [0.1, 0.9])
def test_map_loss_targets_the_teacher_probabilities(target):
    """The student predicts 3/4 at every pixel, so both terms have a closed form."""
    student_logits, teacher_logits = ([torch.full((1, 1, 11, 11), value).logit()] * 5 for value in (0.75, target))
    cross_entropy = -target * math.log(0.75) - (1 - target) * math.log(0.25)
    intersection, total = 88**2 * 0.75 * target, 88**2 * (0.75 + target)
    iou_loss = 1 - (intersection + 1) / (total - intersection + 1)
    assert float(compute_map_loss(student_logits, teacher_logits)) == pytest.approx(
        4 * cross_entropy + 3 * iou_loss, 1e-4
    )


def test_feature_loss_targets_the_retained_teacher_channels():
    teacher_features = torch.tensor([2.0, 5.0, -2.0]).view(1, 3, 1, 1)
    student_features = torch.tensor([1.0, -2.0]).view(1, 2, 1, 1)
    assert float(compute_feature_loss([student_features], [teacher_features], [torch.tensor([0, 2])])) == pytest.approx(
        1 / 8
    )


@pytest.fixture
def distiller(teacher, images):
    groups = ChannelGroups(TracedNetwork(teacher, SMALL_SIDE))
    moments = measure_moments(groups, [images[:4].clone()], OUTPUT_WEIGHTS, None)
    retained = select_channels(groups, moments, 0.9 * groups.count_macs(groups.widths))
    student, recipe = remove_channels(teacher, groups, retained, moments), PruningRecipe(steps=100, amp=False)
    return Distiller(student, groups.traced, groups, retained, recipe, torch.device("cpu"))


def test_feature_nodes_are_encoder_stages_and_head_inputs(teacher):
    traced = TracedNetwork(teacher, SMALL_SIDE)
    heads = [
        {traced.convs[user].name for user in node.users if user in traced.convs} for node in traced.feature_nodes[3:]
    ]
    names = ["sea.conv_out", "ASPP_Global.conv_out", "rru_4.ra_out", "rru_3.ra_out", "rru_2.ra_out"]
    assert heads == [{name} for name in names]
    assert [traced.shapes[node][2] for node in traced.feature_nodes[:3]] == [
        SMALL_SIDE // 8,
        SMALL_SIDE // 16,
        SMALL_SIDE // 32,
    ]


def test_exactly_one_optimizer_updates_each_parameter(distiller):
    distiller.run_step(torch.from_numpy(make_synthetic_pixels(1)), step_index=20)
    state, parameters = distiller.get_state(), list(distiller.network.parameters())
    adam_parameters = [parameters[index] for index in state["optimizer"]["state"]]
    assert all(parameter.ndim == 1 or len(parameter) == 1 for parameter in adam_parameters)
    assert len(adam_parameters) + len(state["muon"]["state"]) == len(parameters)


def test_state_without_muon_resumes(distiller):
    """Version 0.2.0 optimized with Adam only, so its state has no `muon` key."""
    state, batch = distiller.get_state(), torch.from_numpy(make_synthetic_pixels(1))
    adam = torch.optim.Adam(distiller.network.parameters(), 2e-5, fused=True)
    sum(tensor.sum() for tensor in distiller.network.parameters()).backward()
    adam.step()
    adam.zero_grad()
    del state["muon"]
    distiller.restore_state(state | {"optimizer": adam.state_dict()})
    initial_weight = distiller.network.resnet.conv1.weight.clone()
    assert distiller.run_step(batch, step_index=20).isfinite()
    assert not torch.equal(initial_weight, distiller.network.resnet.conv1.weight)


@pytest.mark.full
@pytest.mark.parametrize("encoder", ["resnet50", "res2net50"])
@pytest.mark.parametrize("arch", ["released", "paper"])
def test_default_flops_fraction_is_reachable(arch, encoder):
    groups = ChannelGroups(TracedNetwork(create_network(arch, encoder), 352))
    assert groups.min_macs < 0.75 * PruningRecipe.flops * groups.count_macs(groups.widths)


@deterministic_examples
@given(st.integers(0, 2**32))
def test_augmentation_is_seeded_and_does_not_mix_images(seed):
    images = torch.rand(3, 3, 32, 32) + torch.arange(3)[:, None, None, None]
    first, second = (augment_images(images, np.random.default_rng(seed)) for _ in range(2))
    assert torch.equal(first, second) and not torch.allclose(first, images, atol=0.1)
    assert torch.equal(first.floor(), images.floor())
