"""The ground station: an MQTT broker, a database and the crew's page, for any number of drones."""
