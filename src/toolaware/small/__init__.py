"""All that is only for small models. It plugs in through the ports that any host can use."""
