"""The MQTT link between a drone and the station. It relies on no broker session, will or acknowledgement.

A record is sent as follows:

1. `Uplink` passes it from the agent's thread to the link thread.
2. `MessagePublisher` adds it to the flight's `Outbox`, where it stays until the station acknowledges it.
3. Whenever the rate limit allows, `MessagePublisher` publishes the message that `TransferScheduler` selects.

`OutboxStore` does the disk I/O in the background: it loads images and evicted records, and saves cursors.
"""
