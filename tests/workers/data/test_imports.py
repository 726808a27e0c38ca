import grimp


def test_the_modules_form_no_circle_even_through_imports_for_type_checking():
    graph = grimp.build_graph("workers", cache_dir=None)
    assert graph.nominate_cycle_breakers("workers.data") == set()
