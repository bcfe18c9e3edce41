"""The loops of `winograd`, compiled by Numba.

A batch is (its channels, those in its first part, and each part's place and stride of voxels). A
grid is (D, H, W, the kernel's depth), and its tiles are numbered through all samples. A tile is
transformed in a cube of 6×6×6 vectors, which stays in the fastest cache.
"""

from contextlib import suppress

from numba import njit

from ibunet.kernels.vectors import LANES, fma, full, load, load_one, store

A, B = 0.625, 1.5  # the points are 0, ±A, ±B and infinity; these round less than whole numbers do
ROWS = 4  # of a product, at a time
_ROW, _PLANE = 6 * LANES, 36 * LANES


@njit
def _plus(vector, factor, other):
    return fma(full(factor), other, vector)


@njit
def _store_pair(at, step, even, point, odd):
    store(at, _plus(even, point, odd))
    store(at + step, _plus(even, -point, odd))


@njit
def _line_to_points(at, step, to, stride, window):
    """From 6 inputs if it is a `window`, else from 4 outputs."""
    x0, x1, x2, x3 = load(at), load(at + step), load(at + 2 * step), load(at + 3 * step)
    if window:
        x4, x5 = load(at + 4 * step), load(at + 5 * step)
        store(to, _plus(_plus(x4, -A * A - B * B, x2), A * A * B * B, x0))
        store(to + 5 * stride, _plus(_plus(x5, -A * A - B * B, x3), A * A * B * B, x1))
        _store_pair(to + stride, stride, _plus(x4, -B * B, x2), A, _plus(x3, -B * B, x1))
        _store_pair(to + 3 * stride, stride, _plus(x4, -A * A, x2), B, _plus(x3, -A * A, x1))
    else:
        store(to, x0)
        store(to + 5 * stride, x3)
        _store_pair(to + stride, stride, _plus(x0, A * A, x2), A, _plus(x1, A * A, x3))
        _store_pair(to + 3 * stride, stride, _plus(x0, B * B, x2), B, _plus(x1, B * B, x3))


@njit
def _line_from_points(at, step, to, stride):
    """The transpose of the above for 4 outputs."""
    zero, infinity = load(at), load(at + 5 * step)
    a, minus_a = load(at + step), load(at + 2 * step)
    b, minus_b = load(at + 3 * step), load(at + 4 * step)
    even_a, odd_a = _plus(a, 1.0, minus_a), _plus(a, -1.0, minus_a)
    even_b, odd_b = _plus(b, 1.0, minus_b), _plus(b, -1.0, minus_b)
    store(to, _plus(_plus(zero, 1.0, even_a), 1.0, even_b))
    store(to + stride, _plus(_plus(full(0.0), A, odd_a), B, odd_b))
    store(to + 2 * stride, _plus(_plus(full(0.0), A * A, even_a), B * B, even_b))
    store(to + 3 * stride, _plus(_plus(infinity, A * A * A, odd_a), B * B * B, odd_b))


@njit
def _copy_cube(batch, channel, grid, tile, margin, cube, back):
    """From a vector of a batch's channels to the cube, with zeros around the batch; or `back`."""
    depth, height, width, kd = grid
    start, pitch = (batch[2], batch[3]) if channel < batch[1] else (batch[4] - batch[1], batch[5])
    thick, side = (4 if kd == 3 else 1), 4 + 2 * margin
    rest, column = divmod(tile, (width + 3) // 4)
    rest, row = divmod(rest, (height + 3) // 4)
    sample, layer = divmod(rest, (depth + thick - 1) // thick)
    for i in range(side if kd == 3 else 1):
        d = layer * thick + i - margin * (kd // 2)
        for j in range(side):
            h, own = row * 4 + j - margin, cube + i * _PLANE + j * _ROW
            line = start + channel + ((sample * depth + d) * height + h) * width * pitch
            limit = width if 0 <= d < depth and 0 <= h < height else 0
            for k in range(side):
                w = column * 4 + k - margin
                if not back:
                    store(own + k * LANES, load(line + w * pitch) if 0 <= w < limit else full(0.0))
                elif w < limit:
                    store(line + w * pitch, load(own + k * LANES))


@njit
def _to_points(batch, grid, first, count, window, cube, points, step):
    """Into (points, tiles, channels), with `step` from one point to the next."""
    channels, side = batch[0], 6 if window else 4
    for tile in range(count):
        for channel in range(0, channels, LANES):
            _copy_cube(batch, channel, grid, first + tile, 1 if window else 0, cube, False)
            for j in range(side if grid[3] == 3 else 0):
                for k in range(side):
                    at = cube + j * _ROW + k * LANES
                    _line_to_points(at, _PLANE, at, _PLANE, window)
            for i in range(6 if grid[3] == 3 else 1):
                for k in range(side):
                    at = cube + i * _PLANE + k * LANES
                    _line_to_points(at, _ROW, at, _ROW, window)
                for j in range(6):
                    to = points + (36 * i + 6 * j) * step + tile * channels + channel
                    _line_to_points(cube + i * _PLANE + j * _ROW, LANES, to, step, window)


@njit
def _from_points(batch, grid, first, count, cube, points, step):
    channels = batch[0]
    for tile in range(count):
        for channel in range(0, channels, LANES):
            for i in range(6 if grid[3] == 3 else 1):
                for j in range(6):
                    at = points + (36 * i + 6 * j) * step + tile * channels + channel
                    _line_from_points(at, step, cube + i * _PLANE + j * _ROW, LANES)
                for k in range(4):
                    at = cube + i * _PLANE + k * LANES
                    _line_from_points(at, _ROW, at, _ROW)
            for j in range(4 if grid[3] == 3 else 0):
                for k in range(4):
                    at = cube + j * _ROW + k * LANES
                    _line_from_points(at, _PLANE, at, _PLANE)
            _copy_cube(batch, channel, grid, first + tile, 0, cube, True)


@njit
def _multiply(a, b, c, rows, inner, columns, add):
    """c = a·b, or c += a·b. Each is a place, the stride of rows, and that of columns or vectors."""
    (a, down, across), (b, b_down, b_across), (c, c_down, c_across) = a, b, c
    for panel in range(columns // LANES):
        for row in range(0, rows, ROWS):
            left, right = a + row * down, b + panel * b_across
            to = c + row * c_down + panel * c_across
            c0 = c1 = c2 = c3 = full(0.0)
            if add:
                c0, c1 = load(to), load(to + c_down)
                c2, c3 = load(to + 2 * c_down), load(to + 3 * c_down)
            for _ in range(inner):
                vector = load(right)
                c0 = fma(load_one(left), vector, c0)
                c1 = fma(load_one(left + down), vector, c1)
                c2 = fma(load_one(left + 2 * down), vector, c2)
                c3 = fma(load_one(left + 3 * down), vector, c3)
                left, right = left + across, right + b_down
            store(to, c0)
            store(to + c_down, c1)
            store(to + 2 * c_down, c2)
            store(to + 3 * c_down, c3)


@njit(nogil=True)
def convolve(x, y, dy, filters, dfilters, grid, start, stop, block, scratch, step):
    """Write these tiles of `y`. Unless `dfilters` is 0, fill it with their gradient for `dy`.

    A point's filters are (outputs / LANES, inputs, LANES), and then LANES spare values.
    `scratch` holds the cube and then twice (points, `step`), for a `block` of tiles at a time.
    """
    inputs, outputs, points = x[0], y[0], 216 if grid[3] == 3 else 36
    cube, windows = scratch, scratch + 6 * _PLANE
    results = windows + points * step
    for first in range(start, stop, block):
        count = min(block, stop - first)
        _to_points(x, grid, first, count, True, cube, windows, step)
        if dfilters:
            _to_points(dy, grid, first, count, False, cube, results, step)
        for point in range(points):
            at, own = windows + point * step, point * (inputs * outputs + LANES)
            result = results + point * step, outputs, LANES
            if dfilters:
                dfilter = dfilters + own, LANES, inputs * LANES
                _multiply((at, 1, inputs), result, dfilter, inputs, count, outputs, first > start)
            weights = filters + own, LANES, inputs * LANES
            _multiply((at, inputs, 1), weights, result, count, inputs, outputs, False)
        _from_points(y, grid, first, count, cube, results, step)


with suppress(RuntimeError):  # where no folder can be written, each process compiles it anew
    convolve.enable_caching()
