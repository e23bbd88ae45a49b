"""From an FP32 graph to an FP16 or INT8 one: ranges, calibration, Q/DQ pairs, the budget and tuning."""
