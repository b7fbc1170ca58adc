from samples.census.__main__ import HEADER, prepare

ROW = b"39, State-gov, 77516, Bachelors, 13, Never-married, ?, Not-in-family, White, Male, 2174, 0, 40, Cuba, <=50K\n"


def test_the_publishers_file_gets_a_header_and_a_copy_that_has_one_keeps_it(tmp_path):
    for content in ROW, HEADER + ROW:
        (tmp_path / "adult.data").write_bytes(content)
        prepare(tmp_path, str(tmp_path / "adult.data"))
        assert (tmp_path / "adult.csv").read_bytes() == HEADER + ROW


def test_the_table_as_it_is_reaches_84_percent_in_the_default_number_of_rounds(sample, shared):
    run = sample("census", "--data", shared("data/adult.csv"), "--json", "--set=emulator.workers=1", rounds=10)
    assert run.json["metrics"]["accuracy"] > 0.84  # Always guessing the commoner class gives 0.76.
