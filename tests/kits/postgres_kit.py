"""A PostgreSQL table that a test reads and changes by itself."""

from adbc_driver_postgresql import dbapi

from kits import table_kit


class Postgres(table_kit.Sqlite):
    def __init__(self, uri):
        self.uri = uri
        self.run("drop schema public cascade; create schema public")

    def run(self, script):
        for statement in script.split(";"):
            self.query(statement)

    def query(self, sql):
        with dbapi.connect(self.uri, autocommit=True) as connection, connection.cursor() as cursor:
            cursor.execute(sql)
            return cursor.fetchall() if cursor.description else []

    def columns(self):
        return [
            name
            for (name,) in self.query(
                "select attname::text from pg_attribute where attrelid = 't'::regclass and attnum > 0"
            )
        ]
