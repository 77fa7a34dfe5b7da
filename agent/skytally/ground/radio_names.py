"""Gives each alert a radio name, such as "Bravo 7", that is unique in the station's directory and persistent.

Consecutive alerts get different words, so that two finds reported together do not sound alike.
"""

from collections.abc import Collection

from skytally.ground.database import StationDatabase

_SPELLING_ALPHABET = (  # noqa: SIM905
    "Alpha Bravo Charlie Delta Echo Foxtrot Golf Hotel India Juliet Kilo Lima Mike November Oscar Papa "
    "Quebec Romeo Sierra Tango Uniform Victor Whiskey X-ray Yankee Zulu"
).split()


def format_radio_name(serial: int) -> str:
    """Return the name of the zero-based `serial`. Serials are stored, so this mapping must not change."""
    cycle, word_index = divmod(serial, len(_SPELLING_ALPHABET))
    return f"{_SPELLING_ALPHABET[word_index]} {cycle + 1}"


class RadioNameTable:
    """The radio names in `database`. Not thread-safe."""

    def __init__(self, database: StationDatabase) -> None:
        self._database = database
        self._serials: dict[int, dict[int, int]] = {}
        """Of the loaded flights, by flight key and then find number."""
        self._next_serial = database.read_next_radio_serial()

    def load_flight(self, flight_key: int) -> None:
        self._serials[flight_key] = self._database.read_radio_serials(flight_key)

    def unload_flight(self, flight_key: int) -> None:
        del self._serials[flight_key]

    def assign_name(self, flight_key: int, find_numbers: Collection[int]) -> None:
        """Store a name for each of one alert's `find_numbers` that has none: the alert's, or a new one."""
        serials = self._serials[flight_key]
        serial = min(self._get_serials(flight_key, find_numbers), default=self._next_serial)
        self._next_serial = max(self._next_serial, serial + 1)
        for find_number in find_numbers:
            if find_number not in serials:
                serials[find_number] = serial
                self._database.put_radio_serial(flight_key, find_number, serial)

    def get_name(self, flight_key: int, find_numbers: Collection[int]) -> str:
        """Return the name of the alert with `find_numbers`. Two named alerts that merged keep both names."""
        return " / ".join(map(format_radio_name, sorted(self._get_serials(flight_key, find_numbers))))

    def get_flight_names(self, flight_key: int) -> dict[int, str]:
        """Return the names of the flight's finds, by the drone's and the station's find numbers."""
        serials = self._serials.get(flight_key) or self._database.read_radio_serials(flight_key)
        return {number: format_radio_name(serial) for number, serial in serials.items()}

    def _get_serials(self, flight_key: int, find_numbers: Collection[int]) -> set[int]:
        serials = self._serials[flight_key]
        return {serials[number] for number in find_numbers if number in serials}
