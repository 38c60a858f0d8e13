"""The five MovieLens data sets: their files, columns and checksums."""

from typing import NamedTuple

GENRES = (
    "unknown", "Action", "Adventure", "Animation", "Children's", "Comedy", "Crime",
    "Documentary", "Drama", "Fantasy", "Film-Noir", "Horror", "Musical", "Mystery", "Romance",
    "Sci-Fi", "Thriller", "War", "Western",
)  # fmt: skip
RATINGS = ("user", "movie", "rating", "timestamp")
MOVIES = ("movie", "title", "genres")


class File(NamedTuple):
    name: str
    separator: str
    columns: tuple[str, ...]


class Variant(NamedTuple):
    sha256: str
    """Of the zip."""
    ratings: File = File("ratings.csv", ",", RATINGS)
    movies: File = File("movies.csv", ",", MOVIES)
    users: File | None = None

    def files(self, context: bool = True) -> list[File]:
        files = [self.ratings, self.movies, self.users] if context else [self.ratings]
        return [file for file in files if file]


VARIANTS = {
    "100k": Variant(
        "50d2a982c66986937beb9ffb3aa76efe955bf3d5c6b761f4e3a7cd717c6a3229",
        File("u.data", "\t", RATINGS),
        File("u.item", "|", ("movie", "title", "release", "video", "url", *GENRES)),
        File("u.user", "|", ("user", "age", "gender", "occupation", "zip")),
    ),
    "1m": Variant(
        "a6898adb50b9ca05aa231689da44c217cb524e7ebd39d264c56e2832f2c54e20",
        File("ratings.dat", "::", RATINGS),
        File("movies.dat", "::", MOVIES),
        File("users.dat", "::", ("user", "gender", "age", "occupation", "zip")),
    ),
    "latest-small": Variant("696d65a3dfceac7c45750ad32df2c259311949efec81f0f144fdfb91ebc9e436"),
    "25m": Variant("8b21cfb7eb1706b4ec0aac894368d90acf26ebdfb6aced3ebd4ad5bd1eb9c6aa"),
    "32m": Variant("e4a68655d7386b8f95f2f2424b2ff975dfdd15ffd59e0d864a14dca43e99d6ee"),
}
