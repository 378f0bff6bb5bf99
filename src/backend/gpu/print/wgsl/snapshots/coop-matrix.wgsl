enable f16;
enable wgpu_cooperative_matrix;
@group(0) @binding(0) var<uniform> words: array<vec4<u32>, 5>;
@group(0) @binding(1) var<storage, read> g0: array<vec4<u32>>;
@group(0) @binding(2) var<storage, read> g1: array<vec4<u32>>;
@group(0) @binding(3) var<storage, read_write> g2: array<vec4<u32>>;
var<workgroup> s0: array<vec4<f16>, 320>;
var<workgroup> s1: array<vec4<f16>, 1152>;
var<workgroup> s2: array<vec4<f32>, 256>;

fn high_u32(a: u32, b: u32) -> u32 {
  let middle = (a >> 16u) * (b & 0xffffu) + (((a & 0xffffu) * (b & 0xffffu)) >> 16u);
  let carry = ((a & 0xffffu) * (b >> 16u) + (middle & 0xffffu)) >> 16u;
  return (a >> 16u) * (b >> 16u) + (middle >> 16u) + carry;
}

fn to_half_f32(x: f32) -> u32 {
  let size = bitcast<u32>(x) & 0x7fffffffu;
  var bits = (size - 0x37fff001u + ((size >> 13u) & 1u)) >> 13u;
  if (size < 0x38800000u) { bits = bitcast<u32>(bitcast<f32>(size) + 0.5) - 0x3f000000u; }
  if (size >= 0x47800000u) { bits = select(0x7c00u, 0x7e00u, size > 0x7f800000u); }
  return bits | ((bitcast<u32>(x) >> 16u) & 0x8000u);
}

fn pack_f16_f32(low: f32, high: f32) -> u32 {
  return to_half_f32(low) | (to_half_f32(high) << 16u);
}

@compute @workgroup_size(128)
fn simt_kernel(
  @builtin(local_invocation_index) lane: u32,
  @builtin(workgroup_id) group: vec3<u32>,
  @builtin(num_workgroups) grid: vec3<u32>,
) {
  let thread = i32(lane);
  let block = i32(group.y * grid.x + group.x);
  if (u32(block) >= words[0].x) { return; }
  let o0 = i32(words[0].y);
  let o1 = i32(words[0].z);
  let o2 = i32(words[0].w);
  let p0 = bitcast<u32>(words[1].x);
  let p1 = bitcast<u32>(words[1].y);
  let p2 = bitcast<i32>(words[1].z);
  let p3 = bitcast<u32>(words[1].w);
  let p4 = bitcast<u32>(words[2].x);
  let p5 = bitcast<i32>(words[2].y);
  let p6 = bitcast<i32>(words[2].z);
  let p7 = bitcast<i32>(words[2].w);
  let p8 = bitcast<i32>(words[3].x);
  let p9 = bitcast<i32>(words[3].y);
  let p10 = bitcast<i32>(words[3].z);
  let p11 = bitcast<i32>(words[3].w);
  let p12 = bitcast<f32>(words[4].x);
  let v5 = u32(block);
  let v9 = i32(((high_u32(v5, p0) + v5) >> p1));
  let v13 = ((block - (v9 * p2)) * 64i);
  let v17 = u32(v9);
  let v25 = ((v9 - (i32(((high_u32(v17, p3) + v17) >> p4)) * p5)) * 16i);
  let v36 = ((thread & 3i) * 8i);
  let v40 = ((thread >> u32(2i)) & 15i);
  let v42 = (v25 + v40);
  let v45 = select(0i, (v42 * p9), (v42 < p6));
  let v49 = ((thread & 7i) * 8i);
  let v51 = ((thread >> u32(3i)) & 15i);
  let v52 = (v13 + v49);
  let v54 = select(0i, v52, (v52 < p7));
  let v57 = (thread >> u32(5i));
  let v58 = (v57 >> u32(2i));
  let v59 = (v57 & 3i);
  var m0 = coop_mat16x16<f32, C>();
  let v60 = (v58 * 16i);
  let v61 = (v59 * 16i);
  let v63 = (thread < 64i);
  var v66 = vec4<u32>();
  if (((v36 < p8) & v63)) { v66 = g0[((o0 + (v45 + v36)) >> 3u)]; }
  var v74 = vec4<u32>();
  if ((v51 < p8)) { v74 = g1[((o1 + (v54 + (v51 * p10))) >> 3u)]; }
  let v79 = (v51 + 16i);
  var v83 = vec4<u32>();
  if ((v79 < p8)) { v83 = g1[((o1 + (v54 + (v79 * p10))) >> 3u)]; }
  let v91 = (v36 + (v40 * 40i));
  if (v63) {
    s0[(v91 >> 2u)] = bitcast<vec4<f16>>(vec2<u32>(v66.x, v66.y));
    s0[(v91 >> 2u) + 1] = bitcast<vec4<f16>>(vec2<u32>(v66.z, v66.w));
  }
  let v95 = ((v51 * 72i) + v49);
  s1[(v95 >> 2u)] = bitcast<vec4<f16>>(vec2<u32>(v74.x, v74.y));
  s1[(v95 >> 2u) + 1] = bitcast<vec4<f16>>(vec2<u32>(v74.z, v74.w));
  s1[(v95 >> 2u) + 288] = bitcast<vec4<f16>>(vec2<u32>(v83.x, v83.y));
  s1[(v95 >> 2u) + 289] = bitcast<vec4<f16>>(vec2<u32>(v83.z, v83.w));
  var r1 = 0i;
  for (var v98 = 0i; v98 < p8; v98 += 32i) {
    let v99 = r1;
    let v101 = (v98 + v36);
    var v107 = vec4<u32>();
    if ((((v101 + 32i) < p8) & v63)) { v107 = g0[((o0 + (v45 + v101)) >> 3u) + 4]; }
    let v112 = (v98 + v51);
    let v113 = (v112 + 32i);
    var v117 = vec4<u32>();
    if ((v113 < p8)) { v117 = g1[((o1 + (v54 + (v113 * p10))) >> 3u)]; }
    let v123 = (v112 + 48i);
    var v127 = vec4<u32>();
    if ((v123 < p8)) { v127 = g1[((o1 + (v54 + (v123 * p10))) >> 3u)]; }
    workgroupBarrier();
    let v133 = (v99 * 2304i);
    let v135 = ((v99 * 640i) + (v60 * 40i));
    let m2 = coopLoadT<coop_mat16x16<f16, A>>(&s0[v135 >> 2u], 10u);
    let v136 = (v133 + v61);
    let m3 = coopLoadT<coop_mat16x16<f16, B>>(&s1[v136 >> 2u], 18u);
    m0 = coopMultiplyAdd(m2, m3, m0);
    let m4 = coopLoadT<coop_mat16x16<f16, A>>(&s0[(v135 + 16i) >> 2u], 10u);
    let m5 = coopLoadT<coop_mat16x16<f16, B>>(&s1[(v136 + 1152i) >> 2u], 18u);
    m0 = coopMultiplyAdd(m4, m5, m0);
    let v139 = (v99 ^ 1i);
    let v141 = ((v139 * 640i) + v91);
    if (v63) {
      s0[(v141 >> 2u)] = bitcast<vec4<f16>>(vec2<u32>(v107.x, v107.y));
      s0[(v141 >> 2u) + 1] = bitcast<vec4<f16>>(vec2<u32>(v107.z, v107.w));
    }
    let v143 = ((v139 * 2304i) + v95);
    s1[(v143 >> 2u)] = bitcast<vec4<f16>>(vec2<u32>(v117.x, v117.y));
    s1[(v143 >> 2u) + 1] = bitcast<vec4<f16>>(vec2<u32>(v117.z, v117.w));
    s1[(v143 >> 2u) + 288] = bitcast<vec4<f16>>(vec2<u32>(v127.x, v127.y));
    s1[(v143 >> 2u) + 289] = bitcast<vec4<f16>>(vec2<u32>(v127.z, v127.w));
    r1 = v139;
  }
  let v148 = ((thread & 31i) * 8i);
  let v150 = (v148 & 15i);
  let v152 = (v25 + (v60 + (v148 >> u32(4i))));
  let v153 = (v152 < p6);
  let v154 = (v152 * p11);
  coopStoreT(m0, &s2[(v57 * 256i) >> 2u], 4u);
  workgroupBarrier();
  let v157 = (thread * 8i);
  let v158 = s2[(v157 >> 2u)];
  let v163 = s2[(v157 >> 2u) + 1];
  workgroupBarrier();
  let v169 = (v13 + (v61 + v150));
  if ((v153 & (v169 < p7))) {
    g2[((o2 + (v154 + v169)) >> 3u)] = vec4<u32>(pack_f16_f32((v158.x + p12), (v158.y + p12)), pack_f16_f32((v158.z + p12), (v158.w + p12)), pack_f16_f32((v163.x + p12), (v163.y + p12)), pack_f16_f32((v163.z + p12), (v163.w + p12)));
  }
}
