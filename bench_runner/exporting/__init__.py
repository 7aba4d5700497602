"""The one exporter: from an unedited module to a graph, and from that to the parts that a runtime can take."""
