"""Where a wgmma contraction's sums lie in a thread's registers, and how the copy engine stores their epilogue."""

from compiler.ir import arith, intrinsics
from compiler.ir.buffer import Scope
from compiler.ir.builder import Builder
from compiler.ir.expr import Expr
from compiler.ir.index import flatten, unflatten
from compiler.ir.loop import Loop, Region
from compiler.ir.tensor_cores import WARP, WARP_GROUP
from compiler.schedule.gpu.contract.boxes import LINE, STRIP, Boxes
from compiler.schedule.gpu.contract.groups import Groups
from compiler.schedule.gpu.contract.output import Epilogue, Tile

_HEIGHT = 64  # rows of one instruction


class Sums:
    """A thread's runs are numbered by line of the tile, instruction, place in the line, and upper or lower row."""

    def __init__(self, builder: Builder, groups: Groups, thread: Expr) -> None:
        self.builder, self.groups, self.thread, tiling = builder, groups, thread, groups.tiling
        self.buffer = builder.allocate("sums", groups.problem.contraction.dtype, groups.sums)
        dtype = groups.problem.contraction.kernel.writes[0].buffer.dtype
        self.line = LINE // dtype.bytes if tiling.tensor_store else 4 * groups.run
        self.digits = [tiling.block_n // self.line, tiling.tile_m // _HEIGHT, self.line // (4 * groups.run), 2]
        size = 2 * groups.count * WARP_GROUP // WARP * STRIP * LINE // dtype.bytes
        self.strips = builder.allocate("strips", dtype, size, Scope.SHARED, 8 * LINE)

    def _first_row(self, instruction: Expr) -> Expr:
        """Of this warp's strip."""
        tiling = self.groups.tiling
        group = self.thread // WARP_GROUP % (tiling.block_m // tiling.tile_m)
        return group * tiling.tile_m + instruction * _HEIGHT + self.thread % WARP_GROUP // WARP * STRIP

    def _place(self, item: Expr) -> tuple[Expr, Expr]:
        (line, instruction, within, lower), lane = unflatten(item, self.digits), self.thread % WARP
        column = line * self.line + (within * 4 + lane % 4) * self.groups.run
        return self._first_row(instruction) + lower * 8 + lane // 4, column

    def _topmost(self, item: Expr) -> Expr:
        line, _, within, _ = unflatten(item, self.digits)
        return flatten([line, line * 0, within, line * 0], self.digits)

    def totals(self, item: Expr, at: Expr) -> list[Expr]:
        """Each product's sum for an element of a run."""
        groups, (line, instruction, within, lower) = self.groups, unflatten(item, self.digits)
        eighth = line * (self.line // 8) + within * (groups.run // 2) + at // 2
        slot = instruction * (groups.width // 2) + eighth * 4 + lower * 2 + at % 2
        return [self.buffer[slot + product * groups.tiling.block_n // 2] for product in range(groups.problem.products)]

    def epilogue(self, tile: Tile) -> Epilogue:
        count = self.groups.sums // self.groups.problem.products // self.groups.run
        ahead = int(count * self.groups.fetched_ahead)
        return Epilogue(self.builder, tile, count, self.groups.run, self._place, ahead, self._topmost)

    def store_strips(self, epilogue: Epilogue, sink: Boxes, number: int) -> None:
        """Each warp fills two strips in turn, and the engine writes one out while the other fills."""
        builder, tile, line, run = self.builder, epilogue.tile, self.line, self.groups.run
        (write,) = tile.writes
        unit, runs = 16 // write.buffer.dtype.bytes, self.digits[2] * 2
        width = min(run, unit)
        with epilogue.batches(runs) as strip:
            start = (self.thread // WARP * 2 + strip % 2) * STRIP * line
            with builder.either(strip < epilogue.count // runs % 2) as sides:
                for same_as_last in sides:
                    builder.intrinsic(intrinsics.TENSOR_STORE_WAIT, args=[0 if same_as_last else 1])
            builder.intrinsic(intrinsics.WARP_BARRIER)
            with (
                builder.loop("item", runs, Loop.UNROLL) as within,
                builder.loop("piece", run // width, Loop.UNROLL) as piece,
            ):
                item = strip * runs + within
                row, column = self._place(within)
                column += piece * width
                place = start + row % STRIP * line + ((column // unit) ^ (row % 8)) * unit + column % unit
                # What lies outside the output is computed too, unless that would load from there.
                row, column = self._place(item)
                is_wanted = tile.inside(row, column + piece * width) | arith.lift(epilogue.holds_all)
                with builder.when(is_wanted), builder.loop("lane", width, Loop.VECTOR) as lane:
                    at = piece * width + lane
                    builder.store(
                        self.strips, place + lane, epilogue.finished(write.value, item, at, self.totals(item, at))
                    )
            builder.intrinsic(intrinsics.ASYNC_FENCE)
            builder.intrinsic(intrinsics.WARP_BARRIER)
            with builder.when(arith.equal(self.thread % WARP, 0)):
                across, instruction = unflatten(strip, self.digits[:2])
                row, column = self._first_row(instruction), across * line
                corner = tile.row + row, tile.column + column
                box = Region(write.buffer, tile.at(write.index, *corner), unit, tile.inside(row, column))
                regions = [Region(self.strips, start, STRIP * line), box]
                builder.intrinsic(intrinsics.TENSOR_STORE, regions, [number, *sink.coordinates(tile.batch, *corner)])
                builder.intrinsic(intrinsics.TENSOR_STORE_COMMIT)
