import math
from itertools import combinations

from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from dashboard.charts.labels import Box, place_labels

PLOT = Box(0, 900, 0, 500)
marks = st.tuples(st.sampled_from([150, 164, 178, 250, 400]), st.floats(200, 300))


def distance(box, point):
    nearest = min(max(point[0], box.left), box.right), min(max(point[1], box.bottom), box.top)
    return math.dist(nearest, point)


@settings(max_examples=20, phases=[Phase.generate])
@given(st.lists(marks, min_size=1, max_size=12, unique=True))
def test_labels_never_collide_and_each_is_nearest_to_its_own_mark_or_has_a_leader(points):
    placements = place_labels(["hybrid-deltanet"] * len(points), points, PLOT)
    assert placements or len(points) > 1
    for one, other in combinations((at.box for at in placements or ()), 2):
        assert abs(one.top - other.top) >= 13 or abs(one.left - other.left) >= 7 * 12
    for own, at in zip(points, placements or (), strict=False):
        start = at.leader[0] if at.leader else None
        nearest = min(points, key=lambda p: math.dist(start, p) if start else distance(at.box, p))
        assert nearest == own or math.dist(nearest, own) < 14  # a leader starts 7 pixels out


def test_labels_go_to_either_side_of_a_row_of_marks_and_the_middle_one_gets_a_leader():
    placements = place_labels(["abc"] * 3, [(100, 50), (110, 50), (120, 50)], PLOT)
    assert [bool(at.leader) for at in placements] == [False, True, False]
    assert (placements[0].align, placements[2].align) == ("right", "left")


def test_no_label_is_placed_where_one_has_no_room():
    assert place_labels(["a long name"], [(20, 20)], Box(0, 40, 0, 40)) is None
