"""Maps and masks for metric tests. Run this file with PySODMetrics installed to print tests/data/pysodmetrics.json."""

import json

import numpy as np


def make_metric_cases():
    y, x = np.mgrid[:37, :53]
    speckle = (x * 7919 + y * 104729 + x * y * 31) % 256
    masks = {
        "disc": np.hypot(y - 15, x - 30) < 11,
        "two parts": (np.hypot(y - 8, x - 9) < 5) | ((y > 25) & (x > 33)),
        "thin line": y == x // 2,
        "empty": x < 0,
        "full": x >= 0,
    }
    maps = {
        "blob": 255 / (1 + (np.hypot(y - 17, x - 27) / 10) ** 6),
        "faint": 20 + 60 / (1 + (np.hypot(y - 17, x - 27) / 10) ** 6),
        "speckle": speckle,
        "black": 0 * x,
        "white": 0 * x + 255,
        "exact": 255 * masks["disc"],
    }
    return {
        f"{map_name} on {mask_name}": (levels.astype(np.uint8), mask)
        for map_name, levels in maps.items()
        for mask_name, mask in masks.items()
    }


def compute_toolbox_scores(levels, mask, stretch):
    import py_sod_metrics as sod

    binary_options = {"with_dynamic": False, "with_adaptive": False, "with_binary": True}
    overlap = sod.FmeasureV2({"dice": sod.DICEHandler(**binary_options), "iou": sod.IOUHandler(**binary_options)})
    results = {}
    for metric in (sod.Smeasure(), sod.Emeasure(), sod.WeightedFmeasure(), sod.MAE(), sod.Fmeasure(), overlap):
        metric.step(*((levels, mask.astype(np.uint8) * 255) if stretch else (levels / 255, mask)), normalize=stretch)
        results |= metric.get_results()
    scores = (
        results["sm"],
        results["em"]["curve"].mean(),
        results["wfm"],
        results["mae"],
        results["dice"]["binary"],
        results["iou"]["binary"],
        results["fm"]["curve"].max(),
        results["em"]["curve"].max(),
        results["pr"]["p"].mean(),
        results["pr"]["r"].mean(),
    )
    return [round(float(score), 9) for score in scores]


if __name__ == "__main__":
    rows = (
        f' "{name}": {json.dumps([compute_toolbox_scores(*case, stretch) for stretch in (True, False)])}'
        for name, case in make_metric_cases().items()
    )
    print("{\n" + ",\n".join(rows) + "\n}")
