"""The calls for the ops that visit a row's elements best first: Ranking and Suppression."""

from collections.abc import Sequence

from flowengine.devices.kernels.kernel import Call
from flowengine.devices.kernels.ranking import LeadersKernel, Order, RankingKernel
from flowengine.devices.kernels.ranking_team import TeamRanking, TeamSuppression
from flowengine.devices.kernels.suppression import SuppressionKernel
from flowengine.devices.kernels.target import Target
from flowengine.devices.kernels.teams import Team
from flowengine.ops.graph import MOVE_COST, Value
from flowengine.ops.ordering import Ranking
from flowengine.ops.sizes import known_divisor, product
from flowengine.ops.suppression import Suppression
from flowengine.ops.types import BOOL, FLOAT32, INT64, TensorType

# Each result costs a team four reductions, which is no less than one item takes with a heap. So a
# team saves only on the start, and would multiply the work of a long sort for nothing.
_MOST_TEAM_RANKS = 128


def _leaders(order: Order, x: Value, *lowest: Value) -> Call:
    rows = product(x.dims[:-1])
    keys, positions = (
        Value("scratch", TensorType(dtype, (rows, order.blocks)))
        for dtype in (order.key_dtype(x.dtype), INT64)
    )
    return Call(
        LeadersKernel(order, rows), keys, positions, x, *lowest, work=MOVE_COST * x.type.size
    )


def ranking(target: Target, op: Ranking, x: Value, y: Value) -> list[Call]:
    order, rows = Order(x.dims[-1], op.largest, nan_is_largest=True), product(x.dims[:-1])
    team = Team.along(target, rows, order.width)
    if team.size > 1 and known_divisor(op.count) <= _MOST_TEAM_RANKS:
        return [Call(TeamRanking(team, order, rows, op.count), y, x)]
    leaders = _leaders(order, x)
    return [leaders, Call(RankingKernel(order, rows, op.count), y, *leaders.places)]


def suppression(target: Target, op: Suppression, inputs: Sequence[Value], y: Value) -> list[Call]:
    boxes, scores, *thresholds = inputs
    images, classes, count = scores.dims
    order = Order(count, largest=True, nan_is_largest=False)
    if (team := Team.along(target, images * classes, count)).size > 1:
        is_left = Value("scratch", TensorType(BOOL, scores.dims))
        shared = TeamSuppression(team, order, images, classes, op.most, op.is_strict)
        return [Call(shared, y, is_left, *inputs)]
    leaders = _leaders(order, scores, *thresholds[1:])
    kept = Value("scratch", TensorType(FLOAT32, (images, classes, 4, op.most)))
    kernel = SuppressionKernel(order, images, classes, op.most, op.is_strict)
    return [leaders, Call(kernel, y, kept, *leaders.places[:3], boxes, *thresholds)]
