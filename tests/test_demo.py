import json
from unittest.mock import Mock

from skytally.demo import crew
from skytally.flightlog.directory import list_flights
from skytally.flightlog.reader import read_records
from skytally.schema.records import Find, Label, LabelBox, Review
from skytally.sim.flight import SimulatedFlight
from skytally.sim.search import CREW_COUNT
from support.drones import FakeDrone, PageClient, make_station
from support.external_services import run_skytally, wait_until


def test_demo_flight_is_labelled_over_mqtt_and_audited(tmp_path):
    options = ("--sim-scenario", "dense", "--sim-frames", 300, "--out", tmp_path, "--json")
    result = run_skytally("demo", "--no-browser", *options)
    assert result.returncode == 0, result.stderr
    audit = json.loads(result.stdout)
    assert (audit["integrity"], audit["simulated"], audit["key_trusted"]) == ("sealed", True, True)
    assert audit["overall"]["recall"]["value"] > 0.3, "the crew labelled the spot checks"
    assert "http://127.0.0.1:" in result.stderr
    assert "simulated" in (tmp_path / "report.html").read_text().lower()

    [flight_directory] = list_flights(tmp_path / "station" / "flights")
    annotations = [record for record in read_records(flight_directory) if isinstance(record, Label | Review)]
    assert {annotation.by for annotation in annotations} == {"simulated crew"}
    assert audit["crew_chosen"]["confirmed"] and audit["crew_chosen"]["rejected"]


def test_default_demo_flies_a_reference_pass_that_the_crew_labels(tmp_path):
    result = run_skytally("demo", "--no-browser", "--sim-frames", 180, "--out", tmp_path, "--json")
    assert result.returncode == 0, result.stderr
    audit = json.loads(result.stdout)
    assert audit["reference"]["subjects"] == {"person": CREW_COUNT}
    assert audit["classes"]["person"]["reference_recall"]["value"] > 0.8
    assert audit["reference_finds"] >= CREW_COUNT and audit["crew_chosen"]["confirmed"] == 0
    gaps = json.loads((tmp_path / "gaps.geojson").read_text())["features"]
    assert {gap["properties"]["segment"] for gap in gaps} == {"A", "B", "C"}, "only the pass was flown"


def test_simulated_review_depends_on_ground_truth_under_find():
    find = Find(find=1, name="person", score=0.9, frame=1, xyxy=(10, 10, 20, 30))
    assert crew.decide_review(find, [LabelBox((14, 16, 22, 32), "person")]) == "confirmed"
    assert crew.decide_review(find, [LabelBox((14, 16, 22, 32), "person", difficult=True)]) == "unsure"
    assert (
        crew.decide_review(find, [LabelBox(find.xyxy, "vehicle"), LabelBox((40, 10, 50, 30), "person")])
        == "rejected"
    )


def test_simulated_crew_reserves_spot_checks_and_stops_labelling_after_manual_label(tmp_path):
    with (
        make_station(tmp_path / "station") as station,
        FakeDrone(tmp_path / "log", station.broker_url) as drone,
    ):
        page = PageClient(station.url)
        for _ in range(3):
            drone.add_spot_check()
        wait_until(lambda: station.crew.count_open_spot_checks() == 3)
        spot_check = page.lease_spot_check()
        with crew.SimulatedCrew(station, Mock(SimulatedFlight, length=900, sightings=lambda _frame: [])):
            (label,) = wait_until(lambda: drone.read_logged_records(Label))
            assert (spot_check["frame"], label.frame, label.by) == (3, 2, crew.ANNOTATOR_NAME)
            page.submit_label(spot_check, [])
            for _ in range(3):
                drone.add_spot_check()
            wait_until(lambda: station.crew.count_open_spot_checks() == 4)
            drone.add_find()
            assert wait_until(lambda: drone.read_logged_records(Review))[0].by == crew.ANNOTATOR_NAME, (
                "it still reviews finds"
            )
        assert station.crew.count_open_spot_checks() == 4
