// Which scale a value has.

// A stack of matrices of `rows` by `width`, each cut into `down` by `across` tiles.
struct Tiles {
    u64 rows, width, tile_rows, tile_columns, down, across;
};

struct Place {
    u64 tile;
    // The values from this one to where its row leaves the tile.
    u64 left;
};

// Division is slow, and tiles mostly have sides of a power of two.
INLINE u64 divide(u64 value, u64 divisor) {
    return (divisor & (divisor - 1)) == 0 ? value >> (63 - __clzll(divisor)) : value / divisor;
}

INLINE Place locate(const Tiles& tiles, u64 value) {
    u64 row = divide(value, tiles.width), column = value - row * tiles.width, band = row;
    if (tiles.tile_rows > 1) {
        u64 matrix = row < tiles.rows ? 0 : row / tiles.rows;
        band = matrix * tiles.down + divide(row - matrix * tiles.rows, tiles.tile_rows);
    }
    u64 along = divide(column, tiles.tile_columns);
    return {band * tiles.across + along, lesser(tiles.width, (along + 1) * tiles.tile_columns) - column};
}
