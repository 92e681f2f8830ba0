from tests.helpers import run_python


def test_import_freezes_objects_and_leaves_collection_enabled():
    script = (
        "import gc, sys; from timm_hdarts_cli.startup import import_package; import_package(); import timm_hdarts.api; "
        "print(gc.isenabled(), gc.get_freeze_count() > len(gc.get_objects()), {'matplotlib', 'numba'} & {*sys.modules})"
    )
    assert run_python("-c", script).stdout.strip() == "True True set()"
