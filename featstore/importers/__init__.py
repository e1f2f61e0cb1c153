"""From other people's files to a store. Only `api` loads with featstore: the rest imports Arrow."""
