import logging

from timm_hdarts.utils.logging import logger


def test_records_reach_standard_error_unless_silenced_or_handled_elsewhere(capsys, monkeypatch):
    logger.info("handled by pytest")
    monkeypatch.setattr(logging.root, "handlers", [])
    logger.info("shown")
    logger.setLevel("WARNING")
    logger.info("silenced")
    logger.warning("100% shown")
    logger.setLevel("INFO")
    monkeypatch.setenv("RANK", "1")
    logger.warning("from another process")
    assert capsys.readouterr().err == "shown\nWarning: 100% shown\n"
