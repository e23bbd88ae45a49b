"""The Triton kernels. Tensors are NHWC, and every size except the batch size is a compile-time constant.

Each kernel computes a tile of pixels × channels and passes it to `run_epilogue`, which evaluates the step's expressions
and stores the results. An expression is a nested tuple, unrolled at compile time: see `program.Expression`. Bias,
residual, activation, requantization, gates, resizes and pools are all expressions, so none needs a pass over memory.
`p` is the tuple of buffer pointers. `image`, `y` and `x` are column vectors and the channel indices `c` and `n` are row
vectors, so that they broadcast against the tile.

With programmatic dependent launch (`PDL`), a kernel starts before the previous one ends. It must not access memory
before `wait_for_inputs`.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

ROUNDING_BIAS = tl.constexpr(12582912.0)
"""Adding 1.5 × 2²³ rounds half to even, and leaves the integer in the low bits."""


@triton.jit
def wait_for_inputs(PDL: tl.constexpr) -> None:
    if PDL:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def get_pointers(p: tl.tuple, V: tl.constexpr, image: tl.tensor, y: tl.tensor, x: tl.tensor, c: tl.tensor) -> tl.tensor:
    """Return pointers into `V` = (argument, offset, channels, image, row, column and channel strides).

    An axis with stride 0 keeps size 1, so that a bias or a gate is loaded once and broadcast.
    """
    address = p[V[0]] + V[1] + tl.zeros((1, 1), tl.int32)
    if V[3] != 0 and V[5] != 0:  # This factoring lets the compiler simplify the sum to the original pixel index.
        address += (image * (V[3] // V[5]) + (y * (V[4] // V[5]) + x)) * V[5]
    else:
        if V[3] != 0:
            address += image * V[3]
        if V[4] != 0 or V[5] != 0:
            address += y * V[4] + x * V[5]
    if V[6] != 0:
        address += c * V[6]
    return address


@triton.jit
def load_view(p: tl.tuple, V: tl.constexpr, image: tl.tensor, y: tl.tensor, x: tl.tensor, c: tl.tensor) -> tl.tensor:
    """`image`, `y` and `x` must be in range. Channels `c` that are out of range load as zero."""
    if V[6] != 0:
        values = tl.load(get_pointers(p, V, image, y, x, c), (c >= 0) & (c < V[2]), 0)
    elif V[3] != 0 or V[4] != 0 or V[5] != 0:
        values = tl.load(get_pointers(p, V, image, y, x, c))
    else:
        values = tl.load(p[V[0]] + V[1]) + tl.zeros((1, 1), p[V[0]].dtype.element_ty)
    return values


@triton.jit
def to_float32(values: tl.tensor) -> tl.tensor:
    """For INT8 `values`, this bit manipulation has four times the throughput of the conversion instruction."""
    if values.dtype == tl.int8:
        result = (values.to(tl.int32) + 0x4B400000).to(tl.float32, bitcast=True) - ROUNDING_BIAS
    else:
        result = values.to(tl.float32)
    return result


@triton.jit
def load_weights(
    p: tl.tuple, W: tl.constexpr, k: tl.tensor, n: tl.tensor, LENGTH: tl.constexpr, START: tl.constexpr = 0
) -> tl.tensor:
    """Load weights `START + k` of output channels `n`. `W` = (argument, output channels, row length).

    Weights at `k >= LENGTH` are zero, unless `LENGTH` is 0. `n` is clamped to the last channel.
    """
    address = p[W[0]] + tl.minimum(n, W[1] - 1) * W[2] + START + k[:, None]
    return tl.load(address, k[:, None] < LENGTH, 0) if LENGTH else tl.load(address)


@triton.jit
def create_accumulator(p: tl.tuple, W: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr) -> tl.tensor:
    return tl.zeros((BM, BN), tl.int32 if p[W[0]].dtype.element_ty == tl.int8 else tl.float32)


@triton.jit
def multiply_add(pixels: tl.tensor, weights: tl.tensor, acc: tl.tensor) -> tl.tensor:
    return tl.dot(pixels, weights, acc, input_precision="ieee", out_dtype=acc.dtype)


@triton.jit
def accumulate_convolution(
    p: tl.tuple,
    X: tl.constexpr,
    W: tl.constexpr,
    WINDOW: tl.constexpr,
    image: tl.tensor,
    y: tl.tensor,
    x: tl.tensor,
    n: tl.tensor,
    BK: tl.constexpr,
    ROWS: tl.constexpr,
    SPLIT: tl.constexpr,
) -> tl.tuple:
    """Implicit GEMM over expression `X`. Return one tile for each of `ROWS` rows from `y`. See `program.Window`.

    With `ROWS == 1`, an iteration reduces `BK` of a filter's taps × channels. Otherwise it reduces `BK` from every
    filter row, so that the tiles reuse the weights and their common input rows. With `SPLIT > 1`, a program runs only
    its own range of iterations.
    """
    C: tl.constexpr = WINDOW[2]
    SIZE: tl.constexpr = WINDOW[3]
    STRIDE: tl.constexpr = WINDOW[4]
    FILTER_ROWS: tl.constexpr = SIZE if ROWS > 1 else 1
    TAPS: tl.constexpr = SIZE * SIZE // FILTER_ROWS
    LENGTH: tl.constexpr = TAPS * C if ROWS > 1 else W[2]
    ITERATIONS: tl.constexpr = (TAPS * C + BK - 1) // BK // SPLIT
    top, left = y * STRIDE - WINDOW[6], x * STRIDE - WINDOW[6]
    r = tl.arange(0, BK)
    start = tl.program_id(1) * ITERATIONS if SPLIT > 1 else 0
    tiles: tl.tuple = ()
    for _ in tl.static_range(ROWS):
        tiles += (create_accumulator(p, W, y.shape[0], n.shape[1]),)
    for iteration in range(ITERATIONS):
        k = (start + iteration) * BK + r
        if C % BK == 0:  # The iteration lies within one tap.
            tap, c = (start + iteration) // (C // BK), ((start + iteration) % (C // BK) * BK + r)[None, :]
        else:
            tap, c = (k // C)[None, :], (k % C)[None, :]
        dy, dx = tap // SIZE * WINDOW[5] if ROWS == 1 else 0, tap % SIZE * WINDOW[5]
        pixels: tl.tuple = ()
        weights: tl.tuple = ()
        updated: tl.tuple = ()
        for i in tl.static_range((ROWS - 1) * STRIDE + FILTER_ROWS):
            row, column = top + (dy + i), left + dx
            in_bounds = (row >= 0) & (row < WINDOW[0]) & (column >= 0) & (column < WINDOW[1])
            if C % BK != 0:
                in_bounds = in_bounds & (tap < TAPS)
            if X[0] != "load":
                row, column = tl.where(in_bounds, row, 0), tl.where(in_bounds, column, 0)
                values = tl.where(in_bounds, evaluate_as_dtype(p, X, p[W[0]], 0, image, row, column, c), 0)
            else:
                address = get_pointers(p, X[1], image, top, left, 0) + ((dy + i) * X[1][4] + dx * X[1][5] + c)
                values = (
                    tl.load(address) if WINDOW[6] == 0 and C % BK == 0 and ROWS == 1 else tl.load(address, in_bounds, 0)
                )
            pixels += (values,)
        for i in tl.static_range(FILTER_ROWS):
            weights += (load_weights(p, W, k, n, LENGTH if LENGTH % BK else 0, i * LENGTH),)
        for j in tl.static_range(ROWS):
            acc = tiles[j]
            for i in tl.static_range(FILTER_ROWS):
                acc = multiply_add(pixels[j * STRIDE + i], weights[i], acc)
            updated += (acc,)
        tiles = updated
    return tiles


@triton.jit
def take_maximum(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    return tl.maximum(first, second, tl.PropagateNan.ALL)


@triton.jit
def get_source_indices(index: tl.tensor, IN_SIZE: tl.constexpr, OUT_SIZE: tl.constexpr) -> tl.tuple:
    """Return the two source indices for `index` and the second one's weight, as with `align_corners=True`."""
    SPAN: tl.constexpr = OUT_SIZE - 1 if OUT_SIZE > 1 else 1
    low = index * (IN_SIZE - 1) // SPAN
    weight = (index * (IN_SIZE - 1) - low * SPAN).to(tl.float32) * (1.0 / SPAN)
    return low, tl.minimum(low + 1, IN_SIZE - 1), weight


@triton.jit
def evaluate_resize(
    p: tl.tuple, E: tl.constexpr, image: tl.tensor, y: tl.tensor, x: tl.tensor, c: tl.tensor
) -> tl.tensor:
    top, bottom, wy = get_source_indices(y, E[2], E[4])
    left, right, wx = get_source_indices(x, E[3], E[5])
    upper = (
        evaluate_tree(p, E[1], 0, image, top, left, c) * (1 - wx) + evaluate_tree(p, E[1], 0, image, top, right, c) * wx
    )
    lower = (
        evaluate_tree(p, E[1], 0, image, bottom, left, c) * (1 - wx)
        + evaluate_tree(p, E[1], 0, image, bottom, right, c) * wx
    )
    return upper * (1 - wy) + lower * wy


@triton.jit
def evaluate_pool(
    p: tl.tuple, E: tl.constexpr, image: tl.tensor, y: tl.tensor, x: tl.tensor, c: tl.tensor
) -> tl.tensor:
    """A tap on padding is clamped to the edge, which does not change a maximum. An average counts it as zero."""
    for tap in tl.static_range(E[4] * E[4]):
        row, column = y * E[5] - E[6] + tap // E[4], x * E[5] - E[6] + tap % E[4]
        safe_row, safe_column = tl.minimum(tl.maximum(row, 0), E[2] - 1), tl.minimum(tl.maximum(column, 0), E[3] - 1)
        value = evaluate_tree(p, E[1], 0, image, safe_row, safe_column, c)
        if E[0] == "average":
            value = tl.where((row == safe_row) & (column == safe_column), value * (1.0 / (E[4] * E[4])), 0.0)
        if tap == 0:
            result = value
        elif E[0] == "average":
            result += value
        else:
            result = take_maximum(result, value)
    return result


@triton.jit
def evaluate_tree(
    p: tl.tuple, E: tl.constexpr, tile: tl.tensor, image: tl.tensor, y: tl.tensor, x: tl.tensor, c: tl.tensor
) -> tl.tensor:
    """Evaluate the expression tree `E` in FP32 at pixels (`image`, `y`, `x`) and channels `c`."""
    if E[0] == "tile":
        result = tile
    elif E[0] == "load":
        result = to_float32(load_view(p, E[1], image, y, x, c))
    elif E[0] == "lookup":
        index = load_view(p, E[2], image, y, x, c)
        result = tl.load(get_pointers(p, E[1], image, y, x, c) + index, (c >= 0) & (c < E[1][2]), 0).to(tl.float32)
    elif E[0] == "channels":
        result = evaluate_tree(p, E[1], tile, image, y, x, c + E[2] if E[3] > 1 else c * 0 + E[2])
    elif E[0] == "pad":
        result = tl.where(c < E[2], evaluate_tree(p, E[1], tile, image, y, x, c), 0.0)
    elif E[0] == "parts":
        result = evaluate_tree(p, E[1], tile, image, y, x, c)
        for part in tl.static_range(1, E[2]):
            result += evaluate_tree(p, E[1], tile, image, y, x, c + part * E[3])
    elif E[0] == "convolution":
        result = accumulate_convolution(p, E[1], E[2], E[3], image, y, x, c, E[4], 1, 1)[0].to(tl.float32)
    elif E[0] == "int8":
        result = round_to_int8(p, E[1], tile, image, y, x, c) - ROUNDING_BIAS
    elif E[0] == "float16":
        result = evaluate_tree(p, E[1], tile, image, y, x, c).to(tl.float16).to(tl.float32)
    elif E[0] == "levels":
        result = tl.minimum(tl.maximum(evaluate_tree(p, E[1], tile, image, y, x, c), 0.0), 1.0) * 127.0
    elif E[0] == "resize":
        result = evaluate_resize(p, E, image, y, x, c)
    elif E[0] == "maximum" or E[0] == "average":
        result = evaluate_pool(p, E, image, y, x, c)
    elif E[0] == "relu":
        result = take_maximum(evaluate_tree(p, E[1], tile, image, y, x, c), 0.0)
    elif E[0] == "sigmoid":
        result = tl.sigmoid(evaluate_tree(p, E[1], tile, image, y, x, c))
    else:
        first, second = evaluate_tree(p, E[1], tile, image, y, x, c), evaluate_tree(p, E[2], tile, image, y, x, c)
        if E[0] == "add":
            result = first + second
        elif E[0] == "sub":
            result = first - second
        elif E[0] == "mul":
            result = first * second
        else:
            tl.static_assert(E[0] == "prelu")
            result = tl.where(first < 0, first * second, first)
    return result


@triton.jit
def round_to_int8(
    p: tl.tuple, E: tl.constexpr, tile: tl.tensor, image: tl.tensor, y: tl.tensor, x: tl.tensor, c: tl.tensor
) -> tl.tensor:
    """Return the INT8 value nearest to `E`, plus `ROUNDING_BIAS`."""
    values = evaluate_tree(p, E, tile, image, y, x, c)
    if E[0] != "levels":
        values = tl.minimum(tl.maximum(values, -128.0), 127.0)
    return values + ROUNDING_BIAS


@triton.jit
def evaluate_as_dtype(
    p: tl.tuple,
    E: tl.constexpr,
    pointer: tl.tensor,
    tile: tl.tensor,
    image: tl.tensor,
    y: tl.tensor,
    x: tl.tensor,
    c: tl.tensor,
) -> tl.tensor:
    """Evaluate `E` and convert it to the element type of `pointer`."""
    if pointer.dtype.element_ty == tl.int8:
        values = round_to_int8(p, E, tile, image, y, x, c).to(tl.int32, bitcast=True)
    else:
        values = evaluate_tree(p, E, tile, image, y, x, c)
    return values.to(pointer.dtype.element_ty)


@triton.jit
def store_view(
    p: tl.tuple,
    V: tl.constexpr,
    values: tl.tensor,
    valid: tl.tensor,
    image: tl.tensor,
    y: tl.tensor,
    x: tl.tensor,
    c: tl.tensor,
) -> None:
    mask = valid & (c >= 0) & (c < V[2])
    tl.store(tl.broadcast_to(get_pointers(p, V, image, y, x, c), mask.shape), values, mask)


@triton.jit
def run_epilogue(
    p: tl.tuple,
    STORES: tl.constexpr,
    tile: tl.tensor,
    valid: tl.tensor,
    image: tl.tensor,
    y: tl.tensor,
    x: tl.tensor,
    n: tl.tensor,
) -> None:
    """Each of `STORES` is (expression, view, index of the view's first channel in `tile`)."""
    for index in tl.static_range(len(STORES)):
        c = n - STORES[index][2]
        values = evaluate_as_dtype(p, STORES[index][0], p[STORES[index][1][0]], tile, image, y, x, c)
        store_view(p, STORES[index][1], values, valid, image, y, x, c)


@triton.jit
def get_chain_input(
    p: tl.tuple,
    F: tl.constexpr,
    tile: tl.tensor,
    valid: tl.tensor,
    image: tl.tensor,
    y: tl.tensor,
    x: tl.tensor,
    c: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Return the input of the chained convolution `F` = (source, channels, saved views, weights, stores)."""
    if F[0][0] == "load":
        values = load_view(p, F[0][1], image, y, x, c)
    else:
        values = evaluate_as_dtype(p, F[0], p[F[3][0]], tile, image, y, x, c)
    for index in tl.static_range(len(F[2])):
        store_view(p, F[2][index], values, valid, image, y, x, c)
    if values.dtype != tl.int8 and F[1] % WIDTH != 0:  # A weight of zero would not cancel an infinity.
        values = tl.where(c < F[1], values, 0)
    return tl.broadcast_to(values, (y.shape[0], WIDTH))


@triton.jit
def run_chain(
    p: tl.tuple,
    F: tl.constexpr,
    tile: tl.tensor,
    valid: tl.tensor,
    image: tl.tensor,
    y: tl.tensor,
    x: tl.tensor,
    n: tl.tensor,
    BN: tl.constexpr,
    BF: tl.constexpr,
    BL: tl.constexpr,
) -> None:
    """Run the one or two 1×1 convolutions `F` on `tile`, which must contain all channels of its pixels.

    The first is computed in chunks of `BF` channels. Each chunk is one reduction iteration of the second, which has up
    to `BL` channels, so neither loads its input from memory.
    """
    BM: tl.constexpr = y.shape[0]
    inputs = get_chain_input(p, F[0], tile, valid, image, y, x, n, BN)
    if len(F) > 1:
        out_channels, acc = tl.arange(0, BL)[None, :], create_accumulator(p, F[1][3], BM, BL)
    for start in range(0, F[0][3][1], BF):
        k = start + tl.arange(0, BF)
        weights = load_weights(p, F[0][3], tl.arange(0, BN), k[None, :], F[0][3][2] if F[0][3][2] % BN else 0)
        chunk = multiply_add(inputs, weights, create_accumulator(p, F[0][3], BM, BF)).to(tl.float32)
        run_epilogue(p, F[0][4], chunk, valid, image, y, x, k[None, :])
        if len(F) > 1:
            values = get_chain_input(p, F[1], chunk, valid, image, y, x, k[None, :], BF)
            acc = multiply_add(
                values, load_weights(p, F[1][3], k, out_channels, F[1][3][2] if F[1][3][2] % BF else 0), acc
            )
    if len(F) > 1:
        run_epilogue(p, F[1][4], acc.to(tl.float32), valid, image, y, x, out_channels)


@triton.jit
def compute_tile_indices(
    image_count: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    HALO_BEFORE: tl.constexpr = 0,
    HALO_AFTER: tl.constexpr = 0,
) -> tl.tuple:
    """Return this program's validity mask, pixel coordinates and channels. Out-of-range pixels are clamped.

    Of the `BM` pixels, the first `HALO_BEFORE` belong to the previous program and the last `HALO_AFTER` to the next.
    """
    COLUMNS: tl.constexpr = (CHANNELS + BN - 1) // BN
    offset = tl.arange(0, BM)[:, None]
    index = tl.program_id(0) // COLUMNS * (BM - HALO_BEFORE - HALO_AFTER) + offset - HALO_BEFORE
    m = tl.minimum(tl.maximum(index, 0) if HALO_BEFORE else index, image_count * (HEIGHT * WIDTH) - 1)
    n = tl.program_id(0) % COLUMNS * BN + tl.arange(0, BN)[None, :]
    valid = (index == m) & (offset < BM - HALO_AFTER) if HALO_AFTER else index == m
    return valid, m // (HEIGHT * WIDTH), m // WIDTH % HEIGHT, m % WIDTH, n


@triton.jit
def pointwise(
    p: tl.tuple,
    image_count: tl.tensor,
    SHAPE: tl.constexpr,
    STORES: tl.constexpr,
    CHAIN: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BF: tl.constexpr,
    BL: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    valid, image, y, x, n = compute_tile_indices(image_count, SHAPE[0], SHAPE[1], SHAPE[2], BM, BN)
    wait_for_inputs(PDL)
    run_epilogue(p, STORES, 0, valid, image, y, x, n)
    if len(CHAIN) > 0:
        run_chain(p, CHAIN, 0, valid, image, y, x, n, BN, BF, BL)


@triton.jit
def convolve(
    p: tl.tuple,
    image_count: tl.tensor,
    SHAPE: tl.constexpr,
    STORES: tl.constexpr,
    CHAIN: tl.constexpr,
    X: tl.constexpr,
    W: tl.constexpr,
    WINDOW: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    BF: tl.constexpr,
    BL: tl.constexpr,
    ROWS: tl.constexpr,
    SPLIT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Compute `BM` columns of a strip of `ROWS` rows.

    `SPLIT > 1` lets a layer with few pixels fill the GPU: each program stores its partial sum as extra channels.
    """
    valid, image, strip, x, n = compute_tile_indices(
        image_count, (SHAPE[0] + ROWS - 1) // ROWS, SHAPE[1], SHAPE[2], BM, BN
    )
    wait_for_inputs(PDL)
    tiles = accumulate_convolution(p, X, W, WINDOW, image, strip * ROWS, x, n, BK, ROWS, SPLIT)
    for row in tl.static_range(ROWS):
        tile, y, in_bounds = tiles[row].to(tl.float32), strip * ROWS + row, valid
        if SHAPE[0] % ROWS != 0:
            y, in_bounds = tl.minimum(y, SHAPE[0] - 1), valid & (y < SHAPE[0])
        if SPLIT > 1:
            address = get_pointers(p, STORES[0][1], image, y, x, n + tl.program_id(1) * SHAPE[2])
            tl.store(address, tile, in_bounds & (n < SHAPE[2]))
        else:
            run_epilogue(p, STORES, tile, in_bounds, image, y, x, n)
        if len(CHAIN) > 0:
            run_chain(p, CHAIN, tile, in_bounds, image, y, x, n, BN, BF, BL)


@triton.jit
def gather_pixels(tile: tl.tensor, index: tl.tensor) -> tl.tensor:
    return tl.gather(tile, tl.broadcast_to(tl.minimum(index, tile.shape[0] - 1), (index.shape[0], tile.shape[1])), 0)


@triton.jit
def convolve_and_pool(
    p: tl.tuple,
    image_count: tl.tensor,
    SHAPE: tl.constexpr,
    STORES: tl.constexpr,
    X: tl.constexpr,
    W: tl.constexpr,
    WINDOW: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Convolution followed by a 3×3 max pool with stride 2 and padding 1. `SHAPE` is the pooled shape.

    `BM` columns × `ROWS` rows of sums produce `BM / 2 - 1` columns × `(ROWS - 1) / 2` rows of maxima.
    """
    POOLED: tl.constexpr = ROWS // 2
    STRIPS: tl.constexpr = (SHAPE[0] + POOLED - 1) // POOLED
    _, image, strip, x, n = compute_tile_indices(image_count, STRIPS, 2 * SHAPE[1], SHAPE[2], BM, BN, 2)
    wait_for_inputs(PDL)
    sums = accumulate_convolution(p, X, W, WINDOW, image, strip * (2 * POOLED) - 1, x, n, BK, ROWS, 1)
    first_strip = strip == 0
    valid, image, strip, x, n = compute_tile_indices(image_count, STRIPS, SHAPE[1], SHAPE[2], BM // 2, BN, 0, 1)
    center = 2 * tl.arange(0, BM // 2)[:, None] + 2
    for row in tl.static_range(POOLED):
        above, middle = sums[2 * row].to(tl.float32), sums[2 * row + 1].to(tl.float32)
        if row == 0:
            above = tl.where(first_strip, middle, above)
        column_max = take_maximum(take_maximum(above, middle), sums[2 * row + 2].to(tl.float32))
        tile = take_maximum(gather_pixels(column_max, center), gather_pixels(column_max, center + 1))
        tile = take_maximum(tile, gather_pixels(column_max, tl.where(x == 0, center, center - 1)))
        y = strip * POOLED + row
        run_epilogue(p, STORES, tile, valid & (y < SHAPE[0]), image, tl.minimum(y, SHAPE[0] - 1), x, n)


@triton.jit
def average(
    p: tl.tuple,
    image_count: tl.tensor,
    SHAPE: tl.constexpr,
    STORES: tl.constexpr,
    X: tl.constexpr,
    WINDOW: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Compute the mean of expression `X` over `WINDOW` = (height, width), with one image per program."""
    PIXELS: tl.constexpr = WINDOW[0] * WINDOW[1]
    valid, image, y, x, n = compute_tile_indices(image_count, SHAPE[0], SHAPE[1], SHAPE[2], BM, BN)
    acc = tl.zeros((BK, BN), tl.float32)
    wait_for_inputs(PDL)
    for start in range(0, PIXELS, BK):
        index = start + tl.arange(0, BK)[:, None]
        m = tl.minimum(index, PIXELS - 1)
        acc += tl.where(index == m, evaluate_tree(p, X, 0, image, m // WINDOW[1], m % WINDOW[1], n), 0.0)
    run_epilogue(p, STORES, tl.sum(acc, 0)[None, :] * (1.0 / PIXELS), valid, image, y, x, n)


@triton.jit
def attend(
    p: tl.tuple,
    image_count: tl.tensor,
    SHAPE: tl.constexpr,
    STORES: tl.constexpr,
    Q: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    KEYS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Compute softmax(Q Kᵀ) V for `BM` query positions of one image, against all keys at once. Scores are FP32."""
    PIXELS: tl.constexpr = SHAPE[0] * SHAPE[1]
    ROWS: tl.constexpr = (PIXELS + BM - 1) // BM
    COLUMNS: tl.constexpr = (SHAPE[2] + BN - 1) // BN
    image = tl.program_id(0) // (ROWS * COLUMNS) + tl.zeros((1, 1), tl.int32)
    index, key_index = tl.program_id(0) // COLUMNS % ROWS * BM + tl.arange(0, BM)[:, None], tl.arange(0, KEYS)
    m, j = tl.minimum(index, PIXELS - 1), tl.minimum(key_index, PIXELS - 1)[:, None]
    n, depth = tl.program_id(0) % COLUMNS * BN + tl.arange(0, BN)[None, :], tl.arange(0, BK)[None, :]
    wait_for_inputs(PDL)
    query = load_view(p, Q, image, m // SHAPE[1], m % SHAPE[1], depth)
    key = load_view(p, K, image, j // SHAPE[1], j % SHAPE[1], depth)
    value = load_view(p, V, image, j // SHAPE[1], j % SHAPE[1], n)
    if query.dtype != key.dtype:
        query, key = query.to(tl.float32), key.to(tl.float32)
    scores = tl.where(key_index[None, :] < PIXELS, tl.dot(query, tl.trans(key), input_precision="ieee"), float("-inf"))
    weights = tl.exp(scores - tl.max(scores, 1)[:, None])
    tile = tl.dot(weights.to(value.dtype), value, input_precision="ieee") / tl.sum(weights, 1)[:, None]
    run_epilogue(p, STORES, tile, index == m, image, m // SHAPE[1], m % SHAPE[1], n)
