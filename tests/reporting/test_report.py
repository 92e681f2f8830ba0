from timm_hdarts.reporting.report import Table, write_report


def test_report_without_metrics_renders_escaped_tables(tmp_path):
    table = Table("<i>Results", ["<u>name", "top-1"], [["<script>", 0], ["b", None]])
    write_report(tmp_path, {"command": "select", "repeats": 3}, [], "The winner is b", [], None, tables=[table])
    page = (tmp_path / "report.html").read_text()
    assert "<p>The winner is b.</p>" in page
    assert "<td>&lt;script&gt;</td><td>0</td>" in page and "<td>b</td><td></td>" in page
    assert "<th>repeats</th><td>3</td>" in page
    assert not any(text in page for text in ("<i>", "<u>", "<script>", "Epoch", "Progress"))
