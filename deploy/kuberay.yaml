# A Ray cluster for qkvbench, on Kubernetes with KubeRay 1.6 or later.
# It has never been applied: docs/cluster.md says what was checked, and how to use it.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: qkvbench
spec:
  rayVersion: "2.61.0"
  authOptions:
    mode: token  # KubeRay makes the token, and keeps it in a Secret named qkvbench
  enableInTreeAutoscaling: true  # so submit with --wait-for-nodes
  headGroupSpec:
    rayStartParams:
      num-cpus: "0"  # the head runs the driver and prepares the data, but takes no jobs
    template:
      spec:
        containers:
          - name: ray-head
            image: &image qkvbench:latest  # name the place to which you have pushed it
            envFrom: &settings
              - secretRef: {name: qkvbench-storage}  # the bucket's AWS_* variables, and HF_TOKEN
            env: &data
              - {name: QKVBENCH_DATA, value: /data}
            volumeMounts: &mounts
              - {name: data, mountPath: /data}
            resources:
              requests: {cpu: "8", memory: 32Gi}
              limits: {cpu: "8", memory: 32Gi}
        volumes: &volumes
          - {name: data, emptyDir: {}}  # prepared data: 2 to 4 bytes a token
  workerGroupSpecs:
    # For another GPU, change or copy this group, with its resource and its node affinity.
    - groupName: h100
      replicas: 0
      minReplicas: 0
      maxReplicas: 8
      rayStartParams:
        # The autoscaler knows only what a group declares. This is for `accelerator: H100`.
        resources: '"{\"accelerator_type:H100\": 1}"'
      template:
        spec:
          containers:
            - name: ray-worker
              image: *image
              envFrom: *settings
              env: *data
              volumeMounts: *mounts
              resources:
                requests: {cpu: "8", memory: 64Gi, nvidia.com/gpu: "1"}
                limits: {cpu: "8", memory: 64Gi, nvidia.com/gpu: "1"}
          volumes: *volumes
          affinity:
            nodeAffinity:
              requiredDuringSchedulingIgnoredDuringExecution:
                nodeSelectorTerms:  # either GKE's label, or that of NVIDIA's GPU Operator
                  - matchExpressions:
                      - {key: cloud.google.com/gke-accelerator, operator: In, values: [nvidia-h100-80gb]}
                  - matchExpressions:
                      - {key: nvidia.com/gpu.product, operator: In, values: [NVIDIA-H100-80GB-HBM3]}
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
