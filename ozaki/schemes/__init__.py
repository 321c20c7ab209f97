"""The mathematics: how integers are cut into bytes, and how their product is put together again."""
