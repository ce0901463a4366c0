"""The data-serving daemon. Trainers import `dataserver_client` instead."""
