"""LoRAs: from their files, to the modules that they change, to a pass in which each row has its own."""
