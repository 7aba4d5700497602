source: script
recording: ???
