"""What a plug-in imports. These names stay in later releases, wherever their code moves. See docs/guides/plugins.md."""
