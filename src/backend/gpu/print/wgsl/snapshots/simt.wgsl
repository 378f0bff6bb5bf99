@group(0) @binding(0) var<uniform> words: array<vec4<u32>, 5>;
@group(0) @binding(1) var<storage, read> g0: array<vec4<f32>>;
@group(0) @binding(2) var<storage, read> g1: array<vec4<f32>>;
@group(0) @binding(3) var<storage, read_write> g2: array<vec2<f32>>;
var<workgroup> s0: array<f32, 1152>;
var<workgroup> s1: array<vec2<f32>, 576>;

fn high_u32(a: u32, b: u32) -> u32 {
  let middle = (a >> 16u) * (b & 0xffffu) + (((a & 0xffffu) * (b & 0xffffu)) >> 16u);
  let carry = ((a & 0xffffu) * (b >> 16u) + (middle & 0xffffu)) >> 16u;
  return (a >> 16u) * (b >> 16u) + (middle >> 16u) + carry;
}

@compute @workgroup_size(256)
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
  let k0 = f32(0.0);
  let v5 = u32(block);
  let v9 = i32(((high_u32(v5, p0) + v5) >> p1));
  let v13 = ((block - (v9 * p2)) * 32i);
  let v17 = u32(v9);
  let v24 = ((v9 - (i32(((high_u32(v17, p3) + v17) >> p4)) * p5)) * 32i);
  let v34 = ((thread & 3i) * 4i);
  let v38 = ((thread >> u32(2i)) & 31i);
  let v40 = (v24 + v38);
  let v43 = select(0i, (v40 * p9), (v40 < p6));
  let v48 = ((thread & 7i) * 4i);
  let v52 = ((thread >> u32(3i)) & 15i);
  let v53 = (v13 + v48);
  let v55 = select(0i, v53, (v53 < p7));
  let v56 = (thread & 15i);
  let v58 = ((thread >> u32(4i)) & 15i);
  var r0 = k0;
  var r1 = k0;
  var r2 = k0;
  var r3 = k0;
  let v62 = (thread < 128i);
  var v65 = vec4<f32>();
  if (((v34 < p8) & v62)) { v65 = g0[((o0 + (v43 + v34)) >> 2u)]; }
  var v74 = vec4<f32>();
  if (((v52 < p8) & v62)) { v74 = g1[((o1 + (v55 + (v52 * p10))) >> 2u)]; }
  let v82 = ((v34 * 36i) + v38);
  if (v62) {
    s0[v82] = v65.x;
    s0[v82 + 36] = v65.y;
    s0[v82 + 72] = v65.z;
    s0[v82 + 108] = v65.w;
  }
  let v89 = ((v52 * 36i) + v48);
  if (v62) {
    s1[(v89 >> 1u)] = vec2<f32>(v74.x, v74.y);
    s1[(v89 >> 1u) + 1] = vec2<f32>(v74.z, v74.w);
  }
  var r4 = 0i;
  for (var v90 = 0i; v90 < p8; v90 += 16i) {
    let v91 = r4;
    let v93 = (v90 + v34);
    var v99 = vec4<f32>();
    if ((((v93 + 16i) < p8) & v62)) { v99 = g0[((o0 + (v43 + v93)) >> 2u) + 4]; }
    let v105 = ((v90 + v52) + 16i);
    var v110 = vec4<f32>();
    if (((v105 < p8) & v62)) { v110 = g1[((o1 + (v55 + (v105 * p10))) >> 2u)]; }
    workgroupBarrier();
    for (var v115 = 0i; v115 < 16i; v115 += 1i) {
      let v116 = (v91 * 576i);
      let v119 = (v115 * 36i);
      let v121 = vec2<f32>(s0[((v116 + (v58 * 2i)) + v119)], s0[((v116 + (v58 * 2i)) + v119) + 1]);
      let v127 = s1[(((v116 + (v56 * 2i)) + v119) >> 1u)];
      r0 = fma(v121.x, v127.x, r0);
      r1 = fma(v121.x, v127.y, r1);
      r2 = fma(v121.y, v127.x, r2);
      r3 = fma(v121.y, v127.y, r3);
    }
    let v138 = (v91 ^ 1i);
    let v139 = (v138 * 576i);
    let v140 = (v139 + v82);
    if (v62) {
      s0[v140] = v99.x;
      s0[v140 + 36] = v99.y;
      s0[v140 + 72] = v99.z;
      s0[v140 + 108] = v99.w;
    }
    let v144 = (v139 + v89);
    if (v62) {
      s1[(v144 >> 1u)] = vec2<f32>(v110.x, v110.y);
      s1[(v144 >> 1u) + 1] = vec2<f32>(v110.z, v110.w);
    }
    r4 = v138;
  }
  let v147 = (v13 + (v56 * 2i));
  let v148 = (v147 < p7);
  let v150 = (v24 + (v58 * 2i));
  let v152 = (v150 * p11);
  let v153 = r0;
  let v154 = r1;
  if (((v150 < p6) & v148)) {
    g2[((o2 + (v152 + v147)) >> 1u)] = vec2<f32>((v153 + p12), (v154 + p12));
  }
  let v161 = (v150 + 1i);
  let v163 = (v161 * p11);
  let v164 = r2;
  let v165 = r3;
  if (((v161 < p6) & v148)) {
    g2[((o2 + (v163 + v147)) >> 1u)] = vec2<f32>((v164 + p12), (v165 + p12));
  }
}
