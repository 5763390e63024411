"""The comparison with OpenVINO GenAI, which runs in an environment of its own."""
