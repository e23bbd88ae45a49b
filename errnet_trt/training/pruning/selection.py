"""Select the channels to remove greedily, 16 at a time, by the lowest output error per multiply-accumulate saved.

A removed channel is replaced by its least-squares estimate from the retained channels. Its cost is the estimate's
residual variance times its squared gradient, which includes the gradients of the channels estimated from it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, fx

from ...system.progress import create_progress_bar
from .groups import BLOCK_SIZE, ChannelGroups, RetainedChannels
from .moments import Moments

_CANDIDATE_COUNT = 4 * BLOCK_SIZE


@dataclass
class _ResidualMoments:
    """One tensor's moments, conditioned on the removals so far. The rows of removed channels are undefined."""

    precision: Tensor
    gradients: Tensor

    def compute_costs(self, channels: Tensor) -> Tensor:
        return self.gradients.diagonal()[channels] / self.precision.diagonal()[channels]

    def slice_channels(self, channels: Tensor) -> "_ResidualMoments":
        return _ResidualMoments(*(matrix[channels[:, None], channels] for matrix in (self.precision, self.gradients)))

    def remove_channels(self, channels: Tensor) -> None:
        rows, gradient_rows = self.precision[channels], self.gradients[channels]
        estimate = -torch.linalg.solve(rows[:, channels], rows)
        self.precision.addmm_(rows.T, estimate)
        gradient_rows += gradient_rows[:, channels] @ estimate / 2
        self.gradients.addmm_(torch.cat([estimate, gradient_rows]).T, torch.cat([gradient_rows, estimate]))


_GroupLocations = Sequence[tuple[_ResidualMoments, int]]
"""The moments of each tensor that contains a group, with the group's channel offset in that tensor."""


def _find_cheapest_block(locations: _GroupLocations, retained: Tensor) -> tuple[float, Tensor]:
    """Select among the cheapest of `retained` one at a time: either of two duplicates is cheap, but not both."""
    individual_costs = torch.stack([moments.compute_costs(offset + retained) for moments, offset in locations]).sum(0)
    candidates = retained[individual_costs.argsort(stable=True)[:_CANDIDATE_COUNT]]
    subsets = [moments.slice_channels(offset + candidates) for moments, offset in locations]
    remaining, total_cost, selected = torch.arange(len(candidates)), 0.0, []
    for _ in range(BLOCK_SIZE):
        cost, index = torch.stack([subset.compute_costs(remaining) for subset in subsets]).sum(0).min(0)
        total_cost += float(cost)
        selected.append(remaining[index, None])
        remaining = remaining[remaining != selected[-1]]
        for subset in subsets:
            subset.remove_channels(selected[-1])
    return total_cost, candidates[torch.cat(selected)]


def select_channels(groups: ChannelGroups, moments: Mapping[fx.Node, Moments], max_macs: float) -> RetainedChannels:
    """Return the channels to retain within `max_macs` multiply-accumulates, which must be ≥ `groups.min_macs`."""
    residuals = {
        node: _ResidualMoments(torch.cholesky_inverse(torch.linalg.cholesky(moment.values)), moment.gradients.clone())
        for node, moment in moments.items()
    }
    locations = {
        group: [
            (residuals[node], offset)
            for node in residuals
            for name, offset in groups.get_group_offsets(node)
            if name == group
        ]
        for group in groups.prunable
    }
    retained = {group: torch.arange(width) for group, width in groups.widths.items()}
    widths, candidates = dict(groups.widths), dict[str, tuple[float, Tensor]]()

    def get_excess_mmacs() -> int:
        return max(0, round((groups.count_macs(widths) - max_macs) / 1e6))

    with create_progress_bar("Removing channels", get_excess_mmacs(), "MMAC") as progress:
        while (current_macs := groups.count_macs(widths)) > max_macs:
            cost_per_mac = {}
            for group in (name for name in groups.prunable if widths[name] > BLOCK_SIZE):
                if group not in candidates:
                    candidates[group] = _find_cheapest_block(locations[group], retained[group])
                saved_macs = current_macs - groups.count_macs(widths | {group: widths[group] - BLOCK_SIZE})
                cost_per_mac[group] = candidates[group][0] / saved_macs
            group = min(cost_per_mac, key=cost_per_mac.__getitem__)
            removed = candidates[group][1]
            for entry, offset in locations[group]:
                entry.remove_channels(offset + removed)
            retained[group] = retained[group][~torch.isin(retained[group], removed)]
            widths[group] -= BLOCK_SIZE
            changed_ids = {id(entry) for entry, _ in locations[group]}
            candidates = {
                name: candidate
                for name, candidate in candidates.items()
                if changed_ids.isdisjoint(id(entry) for entry, _ in locations[name])
            }
            progress.update(round((current_macs - max_macs) / 1e6) - get_excess_mmacs())
    return retained
