/* `matmul` with both sides rounded to bfloat16, and float32 sums. It follows pair_tiles.h and matrix_unit.h, of
   which a CPU has one at most. */

#ifdef HAS_PANELS
static void matmul_bfloat16(long m, long n, long k, const float *a, long a_row, long a_step, const float *b,
                            long b_step, float *out, long out_row, const Finish *finish) {
  Packed p;
  p.corner = out, p.out_row = out_row;
  begin_products();
  for (long i = 0; i < m; i += BLOCK_ROWS)
    for (long done = 0; done < k; done += DEPTH) {
      const long rows = m - i < BLOCK_ROWS ? m - i : BLOCK_ROWS, depth = k - done < DEPTH ? k - done : DEPTH;
      p.steps = (depth + 1) / 2, p.add = done > 0, p.finish = done + depth == k ? finish : 0;
      pack_left(&p, rows, depth, a + i * a_row + done * a_step, a_row, a_step);
      for (long j = 0, width; j < n; j += width) {
        width = n - j >= 64 ? 64 : n - j >= 32 ? 32 : 16;
        pack_columns(depth, width, b + done * b_step + j, b_step, p.right, PANEL);
        multiply_panel(&p, rows, width, out + i * out_row, j);
      }
    }
  end_products();
}

int msrl_add_bfloat16(Runtime *runtime) { return is_available() && (runtime->matmul_bfloat16 = matmul_bfloat16); }
#else
int msrl_add_bfloat16(Runtime *runtime) { return 0; }
#endif
