from skytally.common.names import escape_spreadsheet_formula, format_names


def test_truncated_list_reports_omitted_count():
    assert [format_names("abc"[:count], 2) for count in range(4)] == ["none", "a", "a, b", "a, b and 1 more"]


def test_only_formulas_are_escaped():
    formulas, literals = ["=1+1", "\t@SUM(A1)", "\N{FULLWIDTH EQUALS SIGN}1"], ["คน", "사람", "人", "a=b"]
    assert [*map(escape_spreadsheet_formula, formulas + literals)] == [
        f"'{text}" for text in formulas
    ] + literals
