"""S3, Azure and Google Cloud Storage, all through obstore."""

from cascade_dagster.connectors.object_stores.clients import AZURE, GOOGLE, S3

SCHEMES = (S3, *AZURE, GOOGLE)
